"""Find the choices whose expert is full. T tokens, E experts, k choices per token."""

from fractions import Fraction

import torch
from torch import Tensor

from moe_layers.config import Capacity
from moe_layers.kernels.exporting import exporting
from moe_layers.routing.noise import RandomSource


def _ratio(value: float, at_most: int) -> tuple[int, int]:
    """In floating point, 1.1 * 10 would round up to 12 places."""
    return Fraction(min(value, at_most)).limit_denominator(1_000_000).as_integer_ratio()


def _divided_up(dividend: Tensor, divisor: int) -> Tensor:
    return (dividend + (divisor - 1)) // divisor


class Limit:
    def __init__(self, capacity: Capacity, num_experts: int) -> None:
        self._capacity, self._num_experts = capacity, num_experts
        self._factor = _ratio(capacity.factor, num_experts)
        self._eval_factor = _ratio(capacity.eval_factor or capacity.factor, num_experts)
        self._eval_fraction = _ratio(capacity.eval_fraction, 1)

    def places(self, tokens: Tensor, k: int, training: bool) -> Tensor:
        """Of each expert, for this many real tokens."""
        above, below = self._factor if training else self._eval_factor
        if self._capacity.eval_fraction and not training:
            places = _divided_up(tokens * self._eval_fraction[0], self._eval_fraction[1])
        elif self._capacity.rounding == "per_choice":
            places = k * (_divided_up(tokens, self._num_experts) * above // below)
        else:
            places = _divided_up(tokens * (k * above), below * self._num_experts)
        return places.clamp(min=self._capacity.minimum)

    def overflow(
        self,
        experts: Tensor,
        scores: Tensor,
        probs: Tensor,
        places: Tensor,
        source: RandomSource | None,
    ) -> Tensor:
        """[T, k] bool. `source` is None in evaluation.

        A choice whose score is not finite takes no place and is always kept: it pushes no other
        token out, and it still reaches the output, where an overflow check sees it.
        """
        count = self._num_experts
        queue = experts.masked_fill(~scores.isfinite(), count).flatten()
        order = _order(self._capacity.overflow, scores, probs, source)
        if order is None:
            place = _places_taken(queue, count)
        else:
            place = queue.scatter(0, order, _places_taken(queue[order], count))
        return ((place >= places) & (queue < count)).view_as(experts)


def _order(rule: str, scores: Tensor, probs: Tensor, source: RandomSource | None) -> Tensor | None:
    """The flat indices of the choices as they queue; None is token by token."""
    if rule == "score":
        return _best_first(scores.flatten())
    if rule == "random" and source is not None:
        return _best_first(source.uniform(scores).flatten())
    if rule in ("position", "random"):
        return None
    count, k = scores.shape
    tokens = torch.arange(count, device=scores.device)
    if rule == "batch_priority":
        tokens = _best_first(probs.amax(1))
    return (tokens * k + torch.arange(k, device=scores.device)[:, None]).flatten()


def _best_first(values: Tensor) -> Tensor:
    """Ties go by position, which ONNX promises of its top-k."""
    if exporting():
        return values.topk(values.shape[0]).indices
    return values.argsort(descending=True, stable=True)


def _places_taken(queue: Tensor, num_experts: int) -> Tensor:
    """For each choice, how many before it want the same expert. So no place is given twice."""
    if exporting():  # ONNX has no sorted search
        wants = (queue[:, None] == torch.arange(num_experts, device=queue.device)).long()
        return (wants.cumsum(0) * wants).sum(1) - 1
    by_expert, order = queue.sort(stable=True)
    ranks = torch.arange(queue.shape[0], device=queue.device)
    return queue.scatter(0, order, ranks - torch.searchsorted(by_expert, by_expert))
