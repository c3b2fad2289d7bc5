"""The expert that every token visits. Every rank holds all of it. T tokens."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from moe_layers.config import Latent, MoEConfig, Routing, Shared
from moe_layers.experts.module import Experts
from moe_layers.kernels.precision import at_least_fp32, no_autocast
from moe_layers.parallel.groups import Groups
from moe_layers.routing.logits import linear

Shares = tuple[Tensor, Tensor | None]  # [T, 1] weights: the shared expert's, and the routed ones'


class _Gate(nn.Module):
    """One logit for a sigmoid; or two, with a bias, for a softmax over routed and shared."""

    def __init__(self, width: int, residual: bool, **factory: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1 + residual, width, **factory))
        self.bias = nn.Parameter(torch.empty(2, **factory)) if residual else None

    def forward(self, x: Tensor, padding: Tensor | None) -> Shares:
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
            config, hidden_dim=width, num_experts=1, top_k=1,
            routing=Routing(), shared=Shared(), latent=Latent(),
        )  # fmt: skip
        self.expert = Experts(alone, Groups(), **factory)
        self.gate = (
            None if gate == "none" else _Gate(config.model_dim, gate == "residual", **factory)
        )

    def forward(
        self, x: Tensor, padding: Tensor | None, dtype: torch.dtype, shares: Shares | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Its weighted output, and [T, 1] weights for the routed experts' if the gate has any.

        `shares` is the gate's result, if that has run already.
        """
        skipped = x.new_zeros(x.shape[0], dtype=torch.bool) if padding is None else padding
        choices = skipped.long()[:, None]
        if self.gate is None:
            own, routed = torch.ones_like(choices, dtype=at_least_fp32(x.dtype)), None
        else:
            own, routed = self.gate(x, padding) if shares is None else shares
        return self.expert(x, choices, own, dtype=dtype), routed


class SharedCall:
    """One call of a `SharedExpert`, put off until tokens are in flight.

    Attributes:
        routed_share: [T, 1] weights for the routed experts' output, or None. They travel with the
            tokens, so a gate that gives them runs at once.
    """

    def __init__(
        self, shared: SharedExpert, x: Tensor, padding: Tensor | None, dtype: torch.dtype
    ) -> None:
        gate = shared.gate
        shares = None if gate is None or gate.bias is None else gate(x, padding)
        self.routed_share: Tensor | None = None if shares is None else shares[1]
        self._shared, self._arguments = shared, (x, padding, dtype, shares)
        self._output: Tensor | None = None

    def run(self) -> Tensor:
        """The expert's weighted output. Only the first call computes it."""
        output = self._shared(*self._arguments)[0] if self._output is None else self._output
        self._output = output
        return output
