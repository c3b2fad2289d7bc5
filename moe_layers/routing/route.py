"""What the router decided. T tokens, E experts, k choices per token."""

from typing import Any, NamedTuple

from torch import Tensor


class LossInputs(NamedTuple):
    """What the losses alone need."""

    choices: Tensor  # [T, k] by the scores alone: no balancing bias, no groups, no dropping
    clean_logits: Tensor  # [T, E]
    noisy_logits: Tensor


class Route(NamedTuple):
    experts: Tensor  # [T, k] int64, best first. E means no expert: padding, or dropped
    scores: Tensor  # [T, k] the weight of each choice
    probs: Tensor  # [T, E] the scores of all experts, summing to 1
    log_partition: Tensor | None  # [T] logsumexp of the logits, when the z loss needs it
    demand: Tensor  # [E] int64, how often each expert was chosen, before any dropping
    padding: Tensor | None  # [T] bool
    evidence: LossInputs | None = None
    overflow: Tensor | None = None  # [T, k] bool, the choices that found their expert full
    output_weights: Tensor | None = None  # broadcasts to [T, k]: a factor on each expert's output
    fused_load: Tensor | None = None  # [E] the count of `evidence.choices`, from the fused router

    def updated(self, **fields: Any) -> "Route":
        """A copy with these fields changed. torch 2.11 cannot compile `_replace`."""
        return Route(**{**self._asdict(), **fields})

    def sum_over_real_tokens(self, per_token: Tensor) -> Tensor:
        return without_padding(per_token, self.padding).sum(0)

    def weighted(self, factor: Tensor | None) -> "Route":
        if factor is None:
            return self
        weights = self.output_weights
        return self.updated(output_weights=factor if weights is None else weights * factor)


def without_padding(per_token: Tensor, padding: Tensor | None) -> Tensor:
    if padding is None:
        return per_token
    return per_token.masked_fill(padding.view(-1, *[1] * (per_token.dim() - 1)), 0)
