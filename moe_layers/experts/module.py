"""The experts' weights. T tokens of width D, k choices each, E experts of hidden width H."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_layers.config import MoEConfig
from moe_layers.kernels import dropout
from moe_layers.kernels.experts import choose_backend, feed_forward
from moe_layers.precision import no_autocast
from moe_layers.routing.plan import make_plan


class _Bias(nn.Module):
    """Gives a bias a name that ends in `.bias`, by which trainers exempt it from weight decay."""

    def __init__(self, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.bias = bias


class Experts(nn.Module):
    def __init__(self, config: MoEConfig, **factory: Any) -> None:
        super().__init__()
        self.config = config
        count, width, hidden = config.num_experts, config.model_dim, config.hidden_dim
        projected = 2 * hidden if config.gated else hidden

        def weights(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(count, *shape, **factory))

        self.w_in = weights(projected, width)  # gate rows first
        self.w_out = weights(width, hidden)
        self.in_proj = _Bias(weights(projected) if config.bias else None)
        self.out_proj = _Bias(weights(width) if config.bias else None)

    @property
    def b_in(self) -> nn.Parameter | None:
        return self.in_proj.bias

    @property
    def b_out(self) -> nn.Parameter | None:
        return self.out_proj.bias

    def backend(self, dtype: torch.dtype) -> str:
        """The back end that runs these experts in `dtype`."""
        return choose_backend(self.config, self.w_in.device, dtype)

    def forward(self, x: Tensor, experts: Tensor, scores: Tensor, dtype: torch.dtype) -> Tensor:
        """For each token, the sum over its choices of score x expert(token), in `dtype`."""
        config = self.config
        plan, choices = make_plan(experts, len(self.w_in))
        rate = config.dropout if self.training else 0.0
        keys = dropout.draw_keys(scores).flatten().index_select(0, choices) if rate else None
        row_scores = scores.flatten().index_select(0, choices)
        with no_autocast(x.device):
            y = feed_forward(
                self.backend(dtype), x, row_scores, self.w_in, self.b_in, self.w_out,
                plan, keys, config.activation, rate, dtype,
            )  # fmt: skip
            if self.b_out is None:
                return y
            # One small product adds every chosen expert's bias, so no kernel needs to.
            dense = scores.new_zeros(len(x), len(self.w_in) + 1).scatter(1, experts, scores)
            return y.addmm(dense[:, :-1].to(dtype), self.b_out.to(dtype))
