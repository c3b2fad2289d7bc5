"""The experts' weights. T tokens of width D, k choices each, E experts of hidden width H."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layers import functional
from moe_layers.config import MoEConfig
from moe_layers.kernels.exporting import exporting
from moe_layers.kernels.ops.accumulation import Accumulator, Delayed, Jobs
from moe_layers.kernels.ops.experts_check import Variant, choose_backend
from moe_layers.parallel.groups import Groups, is_dtensor
from moe_layers.parallel.shard import ShardedModule


class _Bias(nn.Module):
    """Gives a bias a name that ends in `.bias`, by which trainers exempt it from weight decay."""

    def __init__(self, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.bias = bias

    def forward(self) -> nn.Parameter | None:
        """A host may wait for a parameter's all-gather in a hook of the module that holds it."""
        return self.bias


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # The kernels' own new tensor: a second one of that size would cost its page faults.
        in_place = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        return grad.mul_(ctx.scale) if in_place else grad * ctx.scale, None


class SharedGradients(dict[Tensor, tuple[Tensor, Accumulator]]):
    """Given to several calls of `Experts`, it makes them add into one gradient for each weight."""


class Experts(ShardedModule):
    """This rank's `shard` of the experts.

    Attributes:
        host_accumulator: A host that keeps gradients in buffers of its own sets this. It gives a
            weight's `Accumulator`, or None to leave that weight's gradient to autograd.
    """

    host_accumulator: Callable[[Tensor], Accumulator | None] | None = None
    _jobs: Jobs | None = None

    def __init__(self, config: MoEConfig, groups: Groups, **factory: Any) -> None:
        super().__init__(config, groups)
        width, hidden, sections = config.expert_dim, config.hidden_dim, 1 + config.gated
        new = functools.partial(self.new_parameter, **factory)
        self.w_in = new(sections * hidden, width, sections=sections)  # gate rows first
        self.w_out = new(width, hidden, tensor_dim=2)
        self.in_proj = _Bias(new(sections * hidden, sections=sections) if config.bias else None)
        self.out_proj = _Bias(new(width) if config.bias else None)
        self.mark_parameters()
        self._shapes = {name: weight.shape for name, weight in self.named_parameters()}

    @property
    def b_in(self) -> nn.Parameter | None:
        return self.in_proj.bias

    @property
    def b_out(self) -> nn.Parameter | None:
        return self.out_proj.bias

    @property
    def is_bare(self) -> bool:
        """Whether its parameters are those that it was built with: no parametrization, no more."""
        return dict(self.named_parameters()).keys() == self._shapes.keys()

    def backend(self, dtype: torch.dtype, device: torch.device | None = None) -> str:
        """The back end that runs these experts in `dtype`, by default where the weights lie."""
        if exporting():
            return "torch"
        config, glu, weight = self.config, self.config.glu, self.w_in
        hosted = None if torch.compiler.is_compiling() else self._hosts_accumulator(weight)
        of_chunks = weight.dtype if config.exchange.chunks > 1 else None
        variant = Variant(
            config.expert_dim, config.hidden_dim // self.shard.tensor_size, len(self.shard.experts),
            top_k=1 if config.routing.weigh == "input" else config.top_k,
            activation=config.activation, bias=config.bias, dropout=config.dropout > 0,
            buffer_dtype=hosted.dtype if hosted else of_chunks,
            clamp=glu.clamp, offset=glu.offset, sigmoid_slope=glu.sigmoid_slope,
        )  # fmt: skip
        return choose_backend(config.backend, device or weight.device, dtype, *variant)

    def forward(
        self,
        x: Tensor,
        experts: Tensor,
        scores: Tensor,
        max_rows: int | None = None,
        *,
        dtype: torch.dtype,
        shared: SharedGradients | None = None,
    ) -> Tensor:
        """This rank's part of `functional.experts`, whose arguments and result these are.

        `experts` counts from this rank's first.
        """
        config = self.config
        w_in, into_w_in = self._accumulating(self.w_in, shared)
        w_out, into_w_out = self._accumulating(self.w_out, shared)
        biases = (self.in_proj(), self.out_proj()) if config.bias else (self.b_in, self.b_out)
        b_in, b_out = map(self._scaled, biases)
        self._check_shapes(w_in, w_out, b_in, b_out)
        if b_out is not None and self.shard.tensor_size > 1:
            columns = self.shard.share_of(config.expert_dim)
            b_out = F.pad(b_out, (columns.start, config.expert_dim - columns.stop))
        return functional.experts(
            x, experts, scores, w_in, w_out, b_in, b_out, config.activation, self.backend(dtype),
            glu=config.glu, dtype=dtype, dropout=config.dropout if self.training else 0.0,
            first_unit=self.shard.share_of(config.hidden_dim).start,
            max_rows=max_rows, accumulators=(into_w_in, into_w_out),
        )  # fmt: skip

    @contextlib.contextmanager
    def delaying_gradients(self, jobs: Jobs | None) -> Iterator[None]:
        """Put off the gradients of `w_in` and `w_out` for the calls within this context.

        Args:
            jobs: The backward passes of those calls append functions to it, and the caller must run
                them, in order. Only then do the weights get their gradients. None delays nothing.
        """
        before, self._jobs = self._jobs, jobs
        try:
            yield
        finally:
            self._jobs = before

    def _hosts_accumulator(self, weight: Tensor) -> Accumulator | None:
        return self.host_accumulator(weight) if self.host_accumulator else None

    def _accumulating(
        self, weight: Tensor, shared: SharedGradients | None
    ) -> tuple[Tensor, Accumulator | None]:
        """What the kernels take for `weight`, and where they add its gradient, if anywhere."""
        # A compiled graph cannot write to a buffer that it does not know.
        if not (weight.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_compiling():
            return self._scaled(weight), None
        if shared is not None and weight in shared:
            return shared[weight]
        scaled = self._scaled(weight)
        accumulator = self._hosts_accumulator(scaled)
        if accumulator is None and shared is None and self._jobs is None:
            return scaled, None
        accumulator = accumulator or Accumulator(scaled)
        if self._jobs is not None:
            accumulator = Delayed(accumulator, self._jobs)
        found = accumulator.attach(), accumulator
        if shared is not None:
            shared[weight] = found
        return found

    def _check_shapes(self, *weights: Tensor | None) -> None:
        """A weight may have been replaced by one that fits the others, but not the config."""
        for (name, shape), weight in zip(self._shapes.items(), weights, strict=False):
            if weight is not None and weight.shape != shape:
                raise ValueError(
                    f"experts.{name} has shape {[*weight.shape]}: it must be {[*shape]}"
                )

    def _scaled(self, weight: Any) -> Any:
        """Scaling in backward leaves only averages to `sync_gradients`, so it can be repeated."""
        scale = self.groups.expert_gradient_scale
        if is_dtensor(weight):  # FSDP has gathered this rank's experts
            weight = weight.to_local()
        return weight if weight is None or scale == 1 else _ScaleGradient.apply(weight, scale)
