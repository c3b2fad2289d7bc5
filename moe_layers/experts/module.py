"""The experts' weights. T tokens of width D, k choices each, E experts of hidden width H."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layers.config import MoEConfig
from moe_layers.kernels import dropout
from moe_layers.kernels.exporting import exporting
from moe_layers.kernels.ops.experts import choose_backend, feed_forward
from moe_layers.kernels.plans.experts import sort_choices
from moe_layers.kernels.torch_backend import portable
from moe_layers.parallel.groups import Groups
from moe_layers.parallel.shard import ShardedModule


class _Bias(nn.Module):
    """Gives a bias a name that ends in `.bias`, by which trainers exempt it from weight decay."""

    def __init__(self, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.bias = bias


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.scale, None


class Experts(ShardedModule):
    """This rank's `shard` of the experts."""

    def __init__(self, config: MoEConfig, groups: Groups, **factory: Any) -> None:
        super().__init__(config, groups)
        width, hidden, sections = config.model_dim, config.hidden_dim, 1 + config.gated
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

    def backend(self, dtype: torch.dtype) -> str:
        """The back end that runs these experts in `dtype`."""
        return "torch" if exporting() else choose_backend(self.config, self.w_in.device, dtype)

    def forward(
        self,
        x: Tensor,
        experts: Tensor,
        scores: Tensor,
        max_rows: int | None = None,
        *,
        dtype: torch.dtype,
    ) -> Tensor:
        """For each token, this rank's part of the sum of score x expert(token), in `dtype`.

        `experts` counts from this rank's first; a choice of E is skipped.
        """
        config = self.config
        self._check_shapes()
        w_in, b_in, w_out, b_out = map(self._scaled, (self.w_in, self.b_in, self.w_out, self.b_out))
        rate, keys = config.dropout if self.training else 0.0, None
        if exporting():
            weights = (w_in, b_in, w_out, b_out)
            return portable.feed_forward(x, experts, scores, weights, config.activation, rate)
        choices, offsets = sort_choices(experts, len(w_in), max_rows)
        if rate:
            first_unit = self.shard.share_of(config.hidden_dim).start
            keys = dropout.draw_keys(scores, first_unit).flatten().index_select(0, choices)
        if b_out is not None and self.shard.tensor_size > 1:
            columns = self.shard.share_of(config.model_dim)
            b_out = F.pad(b_out, (columns.start, config.model_dim - columns.stop))
        return feed_forward(
            self.backend(dtype), x, scores, w_in, b_in, w_out, b_out,
            choices, offsets, keys, config.activation, rate, dtype,
        )  # fmt: skip

    def _check_shapes(self) -> None:
        """The kernels would read outside a weight that was replaced by one of another shape."""
        for name, shape in self._shapes.items():
            weight: Any = functools.reduce(getattr, name.split("."), self)
            if weight.shape != shape:
                raise ValueError(
                    f"experts.{name} has shape {[*weight.shape]}: it must be {[*shape]}"
                )

    def _scaled(self, weight: Any) -> Any:
        """Scaling in backward leaves only averages to `sync_gradients`, so it can be repeated."""
        scale = self.groups.expert_gradient_scale
        return weight if weight is None or scale == 1 else _ScaleGradient.apply(weight, scale)
