"""Our layer in the `mlp` slot of Megatron's transformer layer."""

from collections.abc import Callable
from typing import Any, Self

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from moe_layers import Groups, Init, MoE
from moe_layers.options import ConfigError
from moe_megatron.checkpoint.sharded_state import sharded_state
from moe_megatron.compat import hooks
from moe_megatron.config.translate import layer_config
from moe_megatron.model.saved_activations import recomputes, save_less
from moe_megatron.model.stages import Stages
from moe_megatron.model.upcycling import upcycled_state
from moe_megatron.training.main_grad import fuse_gradient_accumulation
from moe_megatron.training.router_controls import RouterControls
from moe_megatron.training.step_end import StepEnd


def _groups(groups: Any) -> Groups:
    if groups.tp_ep.rank() != groups.ep.rank() * groups.expt_tp.size() + groups.expt_tp.rank():
        raise ConfigError(
            "this order of ranks is not supported: tensor-parallel ranks must be adjacent"
        )
    return Groups(
        world=groups.tp_dp_cp,
        data=groups.dp_cp,
        expert=groups.ep,
        tensor=groups.expt_tp,
        replica=groups.expt_dp,
        expert_and_tensor=groups.tp_ep,
        sequence=groups.tp_cp,
        host_averages_experts=True,
    )


def _initialize(moe: MoE, config: Any) -> None:
    if config.perform_initialization:
        first, last = config.init_method, config.output_layer_init_method
        moe.reset_parameters(Init(router=first, router_bias=first, w_in=first, w_out=last))
    elif moe.router.balancing is not None:
        moe.router.balancing.reset()


def _mark_parameters(moe: MoE, config: Any, groups: Any) -> None:
    """Megatron reduces and counts gradients by these marks. Each is silently wrong if left out."""
    shared_like_dense = groups.ep.size() == 1 and groups.expt_tp.size() == groups.tp.size()
    for name, weight in moe.named_parameters():
        if name.startswith("experts."):
            split = {"partition_dim": 1 + (name == "experts.w_out"), "partition_stride": 1}
            vars(weight).update(split, allreduce=shared_like_dense, tensor_model_parallel=True)
        else:
            vars(weight)["sequence_parallel"] = config.sequence_parallel
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(weight)


def _build(config: Any, groups: Any, num_experts: int | None) -> MoE:
    settings = layer_config(config, num_experts)
    moe = MoE(settings, _groups(groups), device="meta", dtype=config.params_dtype)
    if torch.get_default_device().type != "meta":
        moe.to_empty(device="cpu" if config.use_cpu_initialization else torch.cuda.current_device())
    _initialize(moe, config)
    _mark_parameters(moe, config, groups)
    vars(moe.router)["frozen_expert_bias"] = False  # scripts set it where they find it
    if config.gradient_accumulation_fusion:
        fuse_gradient_accumulation(moe)
    save_less(moe, config)
    return moe


class FusedMoELayer(Stages, MoELayer):
    """Our `MoE` as a `MoELayer`. Megatron recognises it by that base class, which is not used.

    Args:
        config: Megatron's `TransformerConfig`.
        pg_collection: Its process groups.
        num_experts: This layer's, if not `config.num_moe_experts`.
        is_mtp_layer: Whether it lies in a block for multi-token prediction.
    """

    def __init__(
        self,
        config: Any,
        pg_collection: Any,
        num_experts: int | None = None,
        is_mtp_layer: bool = False,
        **_: Any,
    ) -> None:
        MegatronModule.__init__(self, config)
        hooks.step_end(StepEnd)
        hooks.upcycling(upcycled_state)
        self.pg_collection, self.is_mtp_layer = pg_collection, is_mtp_layer
        self.moe = _build(config, pg_collection, num_experts)
        self.moe_layer_recompute = recomputes(config, "moe")
        # What Megatron reads from its own layer.
        self.ep_group, self.tp_group = pg_collection.ep, pg_collection.tp
        self.local_expert_indices = list(self.moe.experts.shard.experts)
        self.num_local_experts = len(self.local_expert_indices)
        self.use_shared_expert = self.moe.shared is not None
        self._controls = RouterControls(self)
        self._set_up_stages()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Megatron takes a model off the meta device by making new, empty parameters."""
        was_meta = self.moe.router.weight.is_meta
        super()._apply(fn, recurse)
        if was_meta and not self.moe.router.weight.is_meta:
            _mark_parameters(self.moe, self.config, self.pg_collection)
            if self.config.init_model_with_meta_device:
                _initialize(self.moe, self.config)
        return self

    @property
    def router(self) -> torch.nn.Module:
        """Our router, under the name that Megatron looks for."""
        return self.moe.router

    @property
    def experts(self) -> torch.nn.Module:
        """Our experts, under the name that Megatron looks for."""
        return self.moe.experts

    @property
    def shared_experts(self) -> torch.nn.Module | None:
        """Our shared expert, under the name that Megatron looks for."""
        return self.moe.shared

    def set_for_recompute_pre_mlp_layernorm(self) -> None:
        """Under fp8, Megatron asks a layer to keep its input unquantised. Ours always does."""

    def _inputs(
        self, hidden_states: Tensor, padding_mask: Tensor | None, replay: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if padding_mask is not None:
            ranks, padding_mask = self.pg_collection.tp, padding_mask.bool()
            if padding_mask.shape[1] == len(hidden_states) * ranks.size():
                # Megatron cuts it for sequence parallelism on the first pipeline stage alone.
                padding_mask = padding_mask.tensor_split(ranks.size(), 1)[ranks.rank()]
        experts = self._controls.before_routing(hidden_states, replay)
        return hidden_states.transpose(0, 1), padding_mask, experts

    def forward(
        self,
        hidden_states: Tensor,
        padding_mask: Tensor | None = None,
        replay_topk_idx: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Run the layer. In training, the auxiliary losses ride on the output's gradient.

        Args:
            hidden_states: [sequence, batch, hidden]
            padding_mask: [batch, sequence], True on padding.
            replay_topk_idx: [sequence x batch, top_k], the choices that router replay gives.

        Returns:
            The output, shaped like `hidden_states`, and None in place of a bias.
        """

        def run(states: Tensor) -> Tensor:
            x, padding, experts = self._inputs(states, padding_mask, replay_topk_idx)
            out = self.moe(x, padding, experts=experts)
            hidden = out.hidden.transpose(0, 1).contiguous()
            # Under recompute only the second pass has gradients, so everything counts once.
            return (
                self.attach_losses(hidden, out)
                if self.training and torch.is_grad_enabled()
                else hidden
            )

        # Megatron's checkpoint gives the weights no gradient unless its input needs one.
        if self.moe_layer_recompute and self.training and hidden_states.requires_grad:
            return tensor_parallel.checkpoint(run, False, hidden_states), None
        return run(hidden_states), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """The layer under the keys of Megatron's own. `sharded_state` has the arguments."""
        return sharded_state(self.moe, self.pg_collection, prefix, sharded_offsets, metadata)
