"""From logits to scores. T tokens, E experts, k choices per token."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Scores(NamedTuple):
    """Each is [T, E]."""

    ranking: Tensor  # what top-k looks at
    probs: Tensor  # summing to 1, for the losses


def normalized(scores: Tensor) -> Tensor:
    return scores / scores.sum(-1, keepdim=True).clamp(min=1e-20)


def score(logits: Tensor, kind: str) -> Scores:
    if kind == "sigmoid":
        each = logits.sigmoid()
        return Scores(each, normalized(each))
    probs = logits.softmax(-1)
    return Scores(logits if kind == "softmax_after_top_k" else probs, probs)


def of_choices(scores: Scores, experts: Tensor, kind: str) -> Tensor:
    """[T, k]"""
    chosen = scores.ranking.gather(1, experts)
    return chosen.softmax(-1) if kind == "softmax_after_top_k" else chosen


class _LogPartition(torch.autograd.Function):
    """`logsumexp`, whose gradient is the softmax that is kept anyway."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, probs: Tensor) -> Tensor:
        ctx.save_for_backward(probs)
        return logits.logsumexp(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad[:, None] * ctx.saved_tensors[0], None


def log_partition(logits: Tensor, probs: Tensor, kind: str) -> Tensor:
    if kind == "sigmoid" or not logits.requires_grad:
        return logits.logsumexp(-1)
    result: Tensor = _LogPartition.apply(logits, probs)
    return result
