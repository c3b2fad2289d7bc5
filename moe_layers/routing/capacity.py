"""Drop the choices that find their expert full. T tokens, E experts, k choices per token."""

from fractions import Fraction

import torch
from torch import Tensor

from moe_layers.config import Capacity


def drop_overflow(experts: Tensor, demand: Tensor, capacity: Capacity, finite: Tensor) -> Tensor:
    """Mark choices past their expert's last place with E. They queue token by token.

    A choice whose score is not `finite` takes no place and is always kept: it pushes no other
    token out, and it still reaches the output, where an overflow check sees it.
    """
    num_experts = len(demand)
    # In floating point, 1.1 * 10 rounds up to 12 places.
    factor = Fraction(min(capacity.factor, num_experts)).limit_denominator(1_000_000)
    places = -(-demand.sum() * factor.numerator // (factor.denominator * num_experts))
    queue, order = experts.masked_fill(~finite, num_experts).flatten().sort(stable=True)
    place = torch.arange(len(queue), device=queue.device) - torch.searchsorted(queue, queue)
    late = (place >= places.clamp(min=1)) & (queue < num_experts)
    dropped = torch.empty_like(late).scatter_(0, order, late)
    return experts.masked_fill(dropped.view_as(experts), num_experts)
