"""The layer: route, run the chosen experts, combine."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_layers import stamp
from moe_layers.compat import optimizing, state_dicts
from moe_layers.compat.ddp import protect_experts_from_ddp
from moe_layers.config import MoEConfig
from moe_layers.experts.decoding import Decoder, runs_bare
from moe_layers.experts.init import DeferredInit, Init, initialize
from moe_layers.experts.latent import LatentProjections
from moe_layers.experts.module import Experts, SharedGradients
from moe_layers.experts.shared import SharedCall, SharedExpert
from moe_layers.experts.wrappers import inside, mark_wrappers_parameters
from moe_layers.kernels.exporting import exporting
from moe_layers.kernels.ops.derivatives import refuse_create_graph, refuse_transforms
from moe_layers.kernels.precision import autocast_dtype, compute_dtype
from moe_layers.kernels.select import FLOATS, INTEGERS
from moe_layers.options import ConfigError
from moe_layers.parallel.dispatch.all_to_all import AllToAll
from moe_layers.parallel.dispatch.local import Local
from moe_layers.parallel.dispatch.protocol import (
    Chunk,
    Dispatcher,
    Overlapping,
    Received,
    run_stages,
)
from moe_layers.parallel.dispatch.topology import exchange_group
from moe_layers.parallel.dispatch.traffic import Traffic
from moe_layers.parallel.dtensors import reshard
from moe_layers.parallel.groups import Groups, is_dtensor, size_of
from moe_layers.parallel.shard import ParameterShard, for_this_rank
from moe_layers.parallel.shared_tokens import SumGradients, SumOutputs, check_same_tokens
from moe_layers.parallel.sizes import check_layout
from moe_layers.routing.losses import router_losses, weighted_sum
from moe_layers.routing.route import Route, without_padding
from moe_layers.routing.router import Router
from moe_layers.stats import MoEStats


class MoEOutput(NamedTuple):
    """What `MoE` returns. As a tuple, it lets wrappers such as checkpointing find its tensors.

    Attributes:
        hidden: Shaped like the input, and zero on padding.
        aux_loss: The weighted sum of the router's losses: add it to your loss.
        stats: Counts and other figures of this call.
        balance_loss: The balance loss, unweighted.
        z_loss: The z loss, unweighted; 0 unless it has a weight.
        route: The router's decision. `route.experts` and `route.scores` are [tokens, top_k].
    """

    hidden: Tensor
    aux_loss: Tensor
    stats: MoEStats
    balance_loss: Tensor
    z_loss: Tensor
    route: Route


def _default_dispatcher(config: MoEConfig, groups: Groups) -> Dispatcher:
    return Local() if size_of(exchange_group(groups)) == 1 else AllToAll(config, groups)


class MoE(nn.Module):
    """A Mixture-of-Experts feed-forward layer.

    Args:
        config: Its sizes and options.
        groups: The process groups over which its experts are split. None is this rank alone.
        device: Where the weights lie. On `meta`, call `to_empty` and `reset_parameters` later.
        dtype: The weights': fp32, bf16, fp16 or fp64.
        init: An `Init`, or one function that fills any weight matrix in place.
        dispatcher: What moves tokens between ranks. By default it is our all-to-all.

    Raises:
        ConfigError: An argument is not allowed, or the ranks do not divide the layer.
    """

    _stamps = (stamp.KEY,)  # entries of the state dict that are neither parameters nor buffers
    _decoder: Decoder | None = None
    _deferred = DeferredInit()

    def __init__(
        self,
        config: MoEConfig,
        groups: Groups | None = None,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        init: Init | Callable[[Tensor], Any] | None = None,
        dispatcher: Dispatcher | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(config, MoEConfig):
            raise ConfigError(f"config={config!r} is not allowed: use a MoEConfig")
        if not isinstance(groups, Groups | None):
            raise ConfigError(f"groups={groups!r} is not allowed: use Groups.create(...) or None")
        if dtype is not None and dtype not in FLOATS:
            raise ConfigError(f"dtype={dtype!r} is not allowed: use one of {FLOATS}")
        groups = groups or Groups()
        check_layout(size_of(groups.expert), size_of(groups.tensor), size_of(groups.world), config)
        if dispatcher is not None and (
            isinstance(dispatcher, type) or not isinstance(dispatcher, Dispatcher)
        ):
            raise ConfigError(
                f"dispatcher={dispatcher!r} is not allowed: use an object with the method "
                "`prepare` of moe_layers.parallel.dispatch.Dispatcher, or None"
            )
        self.config, self.groups = config, groups
        self._apply_patches()
        self.dispatcher = _default_dispatcher(config, groups) if dispatcher is None else dispatcher
        self._tokens_checked = False
        self.router = Router(config, groups, device=device, dtype=dtype)
        self.experts = Experts(config, groups, device=device, dtype=dtype)
        self.shared = (
            SharedExpert(config, device=device, dtype=dtype) if config.shared.hidden_dim else None
        )
        self.latent = (
            LatentProjections(config, device=device, dtype=dtype) if config.latent.dim else None
        )
        if self.router.weight.is_meta:
            self._deferred = DeferredInit(Init.of(init))
        self.reset_parameters(init)

    def _apply_patches(self) -> None:
        state_dicts.stamps_in_set_state_dict()
        if self.groups.splits_experts:
            protect_experts_from_ddp()
            state_dicts.watch(self)
            optimizing.experts_in_clip_grad_norm()
            optimizing.protect_experts_from_optimizers()

    def mark_parameters(self) -> dict[str, ParameterShard]:
        """Give shards to the parameters of a wrapper around the experts, such as PEFT's.

        Returns:
            Those shards, by the parameters' names within `experts`.
        """
        return {} if isinstance(self.experts, Experts) else mark_wrappers_parameters(self.experts)

    def reset_parameters(self, init: Init | Callable[[Tensor], Any] | None = None) -> None:
        """Draw all weights anew, as after `to_empty`. Every rank must call it.

        Args:
            init: As for the constructor. If that was on the meta device, its `init` by default.
        """
        reshard(self)
        router, experts = inside(self.router, Router), inside(self.experts, Experts)
        chosen = Init.of(self._deferred.init if init is None else init)
        initialize(router, experts, self.shared, self.latent, chosen)

    def forward(
        self, x: Tensor, padding_mask: Tensor | None = None, *, experts: Tensor | None = None
    ) -> MoEOutput:
        """Route each token, and sum its experts' outputs by their scores.

        Args:
            x: [..., model_dim]. For the sequence loss, a sequence runs along the last of `...`.
            padding_mask: [...] bool, True on padding.
            experts: Choices to replay, such as an earlier `route.experts`: integers of shape
                [tokens, top_k] or [..., top_k]. The scores and gradients are the router's own. A
                choice of `num_experts` or more, or below 0, is none.

        Returns:
            A `MoEOutput`, whose `hidden` is shaped like `x`.
        """
        if experts is None and runs_bare(x) and (decoded := self._decode(x, padding_mask)):
            return decoded
        call = self.start(x, padding_mask, experts=experts)
        return call.finish(run_stages(call.chunks, call.run_experts))

    def _decode(self, x: Tensor, padding_mask: Tensor | None) -> MoEOutput | None:
        parts, decoder = self._modules, self._decoder
        router, experts = parts["router"], parts["experts"]
        if type(self.dispatcher) is not Local or (type(router), type(experts)) != (Router, Experts):
            return None
        if decoder is None or decoder.config is not router.config:  # type: ignore[union-attr]
            decoder = self._decoder = Decoder(self.router, self.experts)
        if (found := decoder(parts, x, padding_mask)) is None:
            return None
        hidden, route, (aux_loss, balance, z, _), losses = found
        stats = MoEStats(route, losses, "cpp", Traffic(x.device))
        return MoEOutput(hidden, aux_loss, stats, balance, z, route)

    def start(
        self, x: Tensor, padding_mask: Tensor | None = None, *, experts: Tensor | None = None
    ) -> "MoECall":
        """Do what `forward` does up to the dispatch, for a host that schedules the stages itself.

        Hooks on this module do not run, so its weights must be gathered already.

        Args:
            x: As for `forward`.
            padding_mask: As for `forward`.
            experts: As for `forward`.

        Returns:
            The call, with its tokens routed and its chunks ready to dispatch.
        """
        return MoECall(self, *self._routed(x, padding_mask, experts), x.shape)

    def route(
        self, x: Tensor, padding_mask: Tensor | None = None, *, experts: Tensor | None = None
    ) -> "RoutedCall":
        """Only route, for a host that gives each stage an autograd graph or a stream of its own.

        Args:
            x: As for `forward`.
            padding_mask: As for `forward`.
            experts: As for `forward`.

        Returns:
            The call, before the dispatcher has seen it.
        """
        return RoutedCall(self, *self._routed(x, padding_mask, experts), x.shape)

    def _routed(
        self, x: Tensor, padding_mask: Tensor | None, experts: Tensor | None
    ) -> tuple[Tensor, Route]:
        self._check_input(x, padding_mask)
        refuse_transforms(self._sources(x))
        tokens = x.reshape(-1, self.config.model_dim).contiguous()
        # A copy, since the statistics read it late, and a caller may reuse its buffer.
        padding = None if padding_mask is None else padding_mask.reshape(-1).clone()
        replay = () if experts is None else (self._checked_choices(experts, x),)
        route = self.router(tokens, padding, *replay)
        if self.groups.shares_tokens and not self._tokens_checked:
            sums = route.sum_over_real_tokens(tokens.detach().abs().float())
            check_same_tokens(sums, self.groups.tensor)
            self._tokens_checked = True
        return tokens, route

    def _check_input(self, x: Tensor, padding_mask: Tensor | None) -> None:
        weight: Tensor = inside(self.experts, Experts).w_in
        width = self.config.model_dim
        if not isinstance(x, Tensor):
            raise TypeError(f"x is a {type(x).__name__}: pass a tensor of shape [..., {width}]")
        if x.dim() == 0 or x.shape[-1] != width:
            raise ValueError(
                f"x has shape {list(x.shape)}: its last dimension must be model_dim={width}"
            )
        if is_dtensor(weight):  # FSDP has yet to gather, move and cast it
            weight = x
        if x.device != weight.device:
            raise ValueError(f"x is on {x.device}: move it to the layer's device, {weight.device}")
        mixable = autocast_dtype(x.device) is not None and {x.dtype, weight.dtype} <= {*FLOATS[:3]}
        if x.dtype != weight.dtype and not mixable:
            raise ValueError(
                f"x has dtype {x.dtype}: cast it to the layer's {weight.dtype}, or use autocast"
            )
        if padding_mask is None:
            return
        if not isinstance(padding_mask, Tensor) or padding_mask.dtype != torch.bool:
            found = getattr(padding_mask, "dtype", type(padding_mask).__name__)
            raise ValueError(f"padding_mask is {found}: pass a torch.bool tensor, True on padding")
        if padding_mask.shape != x.shape[:-1] or padding_mask.device != x.device:
            raise ValueError(
                f"padding_mask has shape {list(padding_mask.shape)} on {padding_mask.device}: "
                f"it must be {list(x.shape[:-1])} on {x.device}, like x without its last dimension"
            )

    def _sources(self, x: Tensor) -> Iterator[Tensor]:
        yield x
        yield from self.parameters()

    def _checked_choices(self, experts: Tensor, x: Tensor) -> Tensor:
        """[tokens, top_k] int64"""
        k, flat = self.config.top_k, (x.numel() // x.shape[-1], self.config.top_k)
        if not isinstance(experts, Tensor) or experts.dtype not in INTEGERS:
            found = getattr(experts, "dtype", type(experts).__name__)
            raise ValueError(f"experts is {found}: pass integers, such as out.route.experts")
        fits = experts.shape == flat if experts.dim() == 2 else experts.shape == (*x.shape[:-1], k)
        if not fits or experts.device != x.device:
            raise ValueError(
                f"experts has shape {list(experts.shape)} on {experts.device}: it must hold "
                f"top_k={k} choices for each token, as {list(flat)} on {x.device}"
            )
        return experts.reshape(flat).long()

    @property
    def version_stamp(self) -> Tensor:
        """The format version, the config and this rank's shard, as `state_dict` stores them."""
        return stamp.encode(self.config, inside(self.experts, Experts).place)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        destination[prefix + stamp.KEY] = self.version_stamp

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        place = inside(self.experts, Experts).place
        # Bare weights, which come from elsewhere, have no stamp to check.
        if prefix + stamp.KEY in state_dict:
            stamp.check(state_dict.pop(prefix + stamp.KEY), self.config, prefix.rstrip("."), place)
        for name, shard in self.mark_parameters().items():
            if (key := f"{prefix}experts.{name}") in state_dict:
                own = self.experts.get_parameter(name)
                state_dict[key] = for_this_rank(state_dict[key], own, shard)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A layer that was pickled whole may be older than `dispatcher` and `latent`."""
        missing = {} if "latent" in state["_modules"] else {"latent": None}
        super().__setstate__({"dispatcher": Local()} | missing | state | {"_decoder": None})
        self._apply_patches()

    def __prepare_scriptable__(self) -> None:
        raise ConfigError("TorchScript is not supported: use torch.compile or torch.export")

    def extra_repr(self) -> str:
        shown = ("model_dim", "hidden_dim", "num_experts", "top_k", "activation", "backend")
        return ", ".join(f"{name}={getattr(self.config, name)}" for name in shown)


class RoutedCall:
    """The steps of one call of a `MoE` that follow the routing. `MoE.route` makes it.

    Each step takes what autograd follows as its arguments, so the graph can be cut between them.

    Attributes:
        inputs: What `prepare` is to dispatch. Here, `experts` counts over all ranks.
        shared: The shared expert's call, if there is one. It has not run.
        padding: [tokens] bool or None, which `routed_output` reads too.
    """

    def __init__(self, layer: MoE, tokens: Tensor, route: Route, shape: Sequence[int]) -> None:
        self._layer, self._route, self._shape = layer, route, shape
        self._dtype, self._traffic = compute_dtype(tokens), Traffic(tokens.device)
        self._gradients: SharedGradients | None = None
        self.shared, self.padding = None, route.padding
        if layer.shared is not None:
            self.shared = SharedCall(layer.shared, tokens, route.padding, self._dtype)
            route = route.weighted(self.shared.routed_share)
        if layer.latent is not None:
            tokens = layer.latent.project_down(tokens, route.padding)
        x, experts, scores = self._experts_inputs(tokens, route)
        if layer.groups.splits_experts:
            if exporting():
                raise ConfigError(
                    "a layer whose experts are split over ranks cannot be exported: "
                    "load its checkpoint into one that has no groups"
                )
            x = x.to(self._dtype)  # what travels is in the compute dtype
        if layer.groups.shares_tokens:
            x, scores = SumGradients.apply(layer.groups.tensor, x, scores)
        self.inputs = Received(x, experts, scores)

    def _experts_inputs(self, x: Tensor, route: Route) -> tuple[Tensor, Tensor, Tensor]:
        experts, scores, more = route.experts, route.scores, route.output_weights
        if self._layer.config.routing.weigh == "output":
            return x, experts, scores if more is None else scores * more
        # To the kernels, each choice is then a token of its own with a single choice.
        inputs = (without_padding(x, route.padding)[:, None] * scores[..., None]).to(self._dtype)
        weights = torch.ones_like(scores) if more is None else more.expand_as(scores)
        return inputs.flatten(0, 1), experts.reshape(-1, 1), weights.reshape(-1, 1)

    def prepare(self, inputs: Received) -> Sequence[Chunk]:
        """Have the dispatcher plan the call.

        Args:
            inputs: The attribute of that name, or tensors with the same values.

        Returns:
            Its chunks, which cover the tokens in order.
        """
        x, experts, scores, _ = inputs
        chunks = self._layer.dispatcher.prepare(x, experts, scores, self._traffic)
        self._gradients = SharedGradients() if len(chunks) > 1 else None
        return chunks

    def run_experts(self, received: Received) -> Tensor:
        """Run this rank's experts.

        Args:
            received: What a chunk's `finish_dispatch` returned.

        Returns:
            [N, expert_dim], for that chunk's `start_combine`.
        """
        output: Tensor = self._layer.experts(*received, dtype=self._dtype, shared=self._gradients)
        return output

    def routed_output(self, combined: Tensor) -> Tensor:
        """Sum over tensor ranks, and undo the latent projection.

        Args:
            combined: The results of the chunks' `finish_combine`, concatenated in order.

        Returns:
            [tokens, model_dim]: the layer's output without the shared expert's.
        """
        layer, route, hidden = self._layer, self._route, combined
        if layer.groups.shares_tokens:
            with self._traffic.timing():
                hidden = SumOutputs.apply(hidden, layer.groups.tensor)
            self._traffic.bytes_sent += hidden.nbytes
        eager = not torch.compiler.is_compiling()  # a graph refuses second derivatives itself
        if eager and layer.groups.splits_experts and hidden.requires_grad:
            hidden.register_hook(refuse_create_graph)
        if layer.config.routing.weigh == "input":
            hidden = hidden.view(*route.scores.shape, hidden.shape[1]).sum(1, dtype=self._dtype)
        return hidden if layer.latent is None else layer.latent.project_up(hidden, route.padding)

    def output(self, hidden: Tensor) -> MoEOutput:
        """Work out the losses and statistics. They need the routing alone. Call it once.

        Args:
            hidden: It is only passed on.

        Returns:
            What `MoE.forward` returns, with that `hidden`.
        """
        layer, route = self._layer, self._route
        losses = router_losses(inside(layer.router, Router), route, self._shape[:-1])
        aux_loss = weighted_sum(losses, layer.config.losses)
        backend = inside(layer.experts, Experts).backend(self._dtype, hidden.device)
        stats = MoEStats(route, losses, backend, self._traffic)
        balance, z = losses["balance"], losses["z"] if "z" in losses else aux_loss.new_zeros(())
        return MoEOutput(hidden, aux_loss, stats, balance, z, route)


class MoECall:
    """One call of a `MoE` between its stages. `MoE.start` makes it.

    Take each chunk through its stages, with `run_experts` between its dispatch and its combine,
    and then call `finish`. Stages of other calls may run in between, in one order on all ranks.
    The first chunk's `start_dispatch` also runs the shared expert, while the tokens travel.

    Attributes:
        chunks: The dispatcher's `Chunk`s, which cover the tokens in order.
    """

    def __init__(self, layer: MoE, tokens: Tensor, route: Route, shape: Sequence[int]) -> None:
        self._call, self._shape = RoutedCall(layer, tokens, route, shape), shape
        self.chunks = self._call.prepare(self._call.inputs)
        if self._call.shared is not None:
            first: Any = Overlapping(self.chunks[0], self._call.shared.run)
            self.chunks = [first, *self.chunks[1:]]

    def run_experts(self, received: Received) -> Tensor:
        """Run this rank's experts.

        Args:
            received: What a chunk's `finish_dispatch` returned.

        Returns:
            [N, expert_dim], for that chunk's `start_combine`.
        """
        return self._call.run_experts(received)

    def finish(self, combined: Tensor) -> MoEOutput:
        """Sum over tensor ranks, add the shared expert, and work out the losses.

        Args:
            combined: The results of the chunks' `finish_combine`, concatenated in order.

        Returns:
            What `MoE.forward` returns.
        """
        call = self._call
        hidden = call.routed_output(combined)
        if call.shared is not None:
            hidden = hidden + call.shared.run()
        # On a view, a caller's `+=` would drop the hooks that FSDP puts on our output.
        shaped = Tensor.view if exporting() else torch.ops.aten._unsafe_view.default
        return call.output(shaped(hidden, self._shape))
