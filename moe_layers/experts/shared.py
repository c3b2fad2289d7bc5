"""The expert that every token visits. Every rank holds all of it. T tokens."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from moe_layers.config import MoEConfig, Routing, Shared
from moe_layers.experts.module import Experts
from moe_layers.kernels.precision import at_least_fp32, no_autocast
from moe_layers.parallel.groups import Groups
from moe_layers.routing.logits import linear


class _Gate(nn.Module):
    """One logit for a sigmoid; or two, with a bias, for a softmax over routed and shared."""

    def __init__(self, width: int, residual: bool, **factory: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1 + residual, width, **factory))
        self.bias = nn.Parameter(torch.empty(2, **factory)) if residual else None

    def forward(self, x: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor | None]:
        with no_autocast(x.device):
            logits = linear(x, self.weight, self.bias, padding)
            if self.bias is None:
                return logits.sigmoid(), None
            shares = logits.softmax(-1)
            return shares[:, 1:], shares[:, :1]


class SharedExpert(nn.Module):
    """It runs on the same kernels as the routed experts, as a layer of one."""

    def __init__(self, config: MoEConfig, **factory: Any) -> None:
        super().__init__()
        width, gate = config.shared.hidden_dim, config.shared.gate
        alone = replace(
            config, hidden_dim=width, num_experts=1, top_k=1, routing=Routing(), shared=Shared()
        )
        self.expert = Experts(alone, Groups(), **factory)
        self.gate = (
            None if gate == "none" else _Gate(config.model_dim, gate == "residual", **factory)
        )

    def forward(
        self, x: Tensor, padding: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """Its weighted output, and [T, 1] weights for the routed experts' if the gate has any."""
        skipped = x.new_zeros(x.shape[0], dtype=torch.bool) if padding is None else padding
        choices = skipped.long()[:, None]
        if self.gate is None:
            own, routed = torch.ones_like(choices, dtype=at_least_fp32(x.dtype)), None
        else:
            own, routed = self.gate(x, padding)
        return self.expert(x, choices, own, dtype=dtype), routed
