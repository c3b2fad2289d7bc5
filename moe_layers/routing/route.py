"""What the router decided. T tokens, E experts, k choices per token."""

from typing import Any, NamedTuple

from torch import Tensor


class LossInputs(NamedTuple):
    """What the losses alone need."""

    choices: Tensor  # [T, k] by the scores alone: no balancing bias, no groups, no dropping
    clean_logits: Tensor  # [T, E]
    noisy_logits: Tensor


class Route(NamedTuple):
    """The router's decision for T tokens, which choose k of E experts.

    Attributes:
        experts: [T, k] int64, best first. E means no expert: padding, or dropped.
        scores: [T, k] the weight of each choice.
        probs: [T, E] the scores of all experts, summing to 1.
        log_partition: [T] logsumexp of the logits, when the z loss needs it.
        demand: [E] int64, how often each expert was chosen, before any dropping.
        padding: [T] bool, True on padding.
        evidence: the choices and logits that only the losses need.
        overflow: [T, k] bool, the choices that found their expert full.
        output_weights: broadcasts to [T, k]: a factor on each expert's output.
        fused_load: [E] the count of `evidence.choices`, from the fused router.
    """

    experts: Tensor
    scores: Tensor
    probs: Tensor
    log_partition: Tensor | None
    demand: Tensor
    padding: Tensor | None
    evidence: LossInputs | None = None
    overflow: Tensor | None = None
    output_weights: Tensor | None = None
    fused_load: Tensor | None = None

    def updated(self, **fields: Any) -> "Route":
        """A copy with these `fields` changed. torch 2.11 cannot compile `_replace`."""
        return Route(**{**self._asdict(), **fields})

    def sum_over_real_tokens(self, per_token: Tensor) -> Tensor:
        """Sum `per_token`, [T, ...], over the tokens that are not padding."""
        return without_padding(per_token, self.padding).sum(0)

    def weighted(self, factor: Tensor | None) -> "Route":
        """A copy whose `output_weights` are multiplied by `factor`, if there is one."""
        if factor is None:
            return self
        weights = self.output_weights
        return self.updated(output_weights=factor if weights is None else weights * factor)


def without_padding(per_token: Tensor, padding: Tensor | None) -> Tensor:
    if padding is None:
        return per_token
    return per_token.masked_fill(padding.view(-1, *[1] * (per_token.dim() - 1)), 0)
