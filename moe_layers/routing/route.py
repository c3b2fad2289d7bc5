"""What the router decided. T tokens, E experts, k choices per token."""

from typing import NamedTuple

import torch
from torch import Tensor


class Route(NamedTuple):
    experts: Tensor  # [T, k] int64, best first. E means no expert: padding, or dropped
    scores: Tensor  # [T, k] the weight of each choice
    probs: Tensor  # [T, E] softmax over all experts
    log_partition: Tensor | None  # [T] logsumexp of the logits, when the z loss needs it
    demand: Tensor  # [E] int64, how often each expert was chosen, before any dropping
    padding: Tensor | None  # [T] bool

    def sum_over_real_tokens(self, per_token: Tensor) -> Tensor:
        if self.padding is None:
            return per_token.sum(0)
        padding = self.padding.view(-1, *[1] * (per_token.dim() - 1))
        return per_token.masked_fill(padding, 0).sum(0)


def count_per_expert(experts: Tensor, num_experts: int) -> Tensor:
    """Like `bincount`, which would make the host wait for the device."""
    flat = experts.flatten()
    counts = flat.new_zeros(num_experts + 1).scatter_add_(0, flat, torch.ones_like(flat))
    return counts[:num_experts]
