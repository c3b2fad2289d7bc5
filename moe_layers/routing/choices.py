"""From logits to scores, and from those to choices. T tokens, E experts, k choices per token."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers.config import Noise, Routing
from moe_layers.routing.noise import RandomSource


class Scores(NamedTuple):
    """Each is [T, E]."""

    ranking: Tensor  # what groups and the balancing bias look at
    probs: Tensor  # summing to 1, for the losses


def _log_scores(logits: Tensor, kind: str) -> Tensor:
    """Up to a constant per token. Their softmax gives the shares of scores that would underflow."""
    return F.logsigmoid(logits) if kind == "sigmoid" else logits


def score(logits: Tensor, kind: str) -> Scores:
    probs = _log_scores(logits, kind).softmax(-1)
    if kind == "sigmoid":
        return Scores(logits.sigmoid(), probs)
    return Scores(logits if kind == "softmax_after_top_k" else probs, probs)


def _picked(logits: Tensor, experts: Tensor) -> Tensor:
    """`logits.gather(1, experts)`, which would keep all logits for backward."""
    rows = torch.arange(logits.shape[0], device=logits.device)[:, None] * logits.shape[1]
    return logits.flatten().index_select(0, (rows + experts).flatten()).view_as(experts)


def renormalized(logits: Tensor, experts: Tensor, kind: str) -> Tensor:
    """[T, k]: the scores of `experts`, scaled to sum to 1."""
    return _log_scores(_picked(logits, experts), kind).softmax(-1)


def renormalized_after_drop(logits: Tensor, experts: Tensor, kind: str) -> Tensor:
    """Like `renormalized`, where a choice may be E, which gets 0."""
    dropped = experts == logits.shape[1]
    logs = _log_scores(_picked(logits, experts.masked_fill(dropped, 0)), kind)
    shares = logs.masked_fill(dropped, torch.finfo(logs.dtype).min).softmax(-1)
    return shares.masked_fill(dropped, 0)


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


def group_rank_by(routing: Routing, k: int) -> int:
    """A group ranks by the sum of this many best scores."""
    return routing.group_rank_by or max(k // routing.top_groups, 1) if routing.groups > 1 else 1


def outside_best_groups(ranking: Tensor, routing: Routing, k: int) -> Tensor:
    """[T, E] bool"""
    size = ranking.shape[1] // routing.groups
    summed = group_rank_by(routing, k)
    of_groups = ranking.unflatten(1, (routing.groups, size)).topk(summed).values.sum(-1)
    best = of_groups.topk(routing.top_groups).indices
    group = torch.arange(ranking.shape[1], device=ranking.device) // size
    return (best[..., None] != group).all(1)


def sampled(ranking: Tensor, probs: Tensor, k: int, noise: Noise, source: RandomSource) -> Tensor:
    """[T, k]. The best of `log p + Gumbel noise` are a sample of p without replacement.

    An expert whose `ranking` is -inf is never drawn.
    """
    drawn = probs.clamp(min=1e-37).log() + source.gumbel(probs)
    drawn = drawn.masked_fill(ranking == -torch.inf, -torch.inf)
    first = (drawn if noise.first_expert == "sampled" else ranking).argmax(1, keepdim=True)
    rest = (drawn if noise.second_expert == "sampled" else ranking).scatter(1, first, -torch.inf)
    return torch.cat([first, rest.topk(k - 1).indices], 1)


def replayed(given: Tensor, missing: Tensor, own: Tensor) -> Tensor:
    """[T, k]: `given`, with its `missing` places filled by the router's `own` other choices.

    A dropped choice no longer names its expert, but its score is still part of the
    renormalisation and of the balance loss.
    """
    taken = (own[:, :, None] == given[:, None, :]).any(2)
    spare = own.gather(1, taken.int().argsort(dim=1, stable=True))
    return torch.where(missing, spare.gather(1, (missing.cumsum(1) - 1).clamp(min=0)), given)
