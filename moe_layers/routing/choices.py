"""Which experts a token asks for. T tokens, E experts, k choices per token."""

import torch
from torch import Tensor

from moe_layers.config import Noise, Routing
from moe_layers.routing.noise import Dice


def outside_best_groups(ranking: Tensor, routing: Routing, k: int) -> Tensor:
    """[T, E] bool"""
    size = ranking.shape[1] // routing.groups
    summed = routing.group_rank_by or max(k // routing.top_groups, 1)
    of_groups = ranking.unflatten(1, (routing.groups, size)).topk(summed).values.sum(-1)
    best = of_groups.topk(routing.top_groups).indices
    group = torch.arange(ranking.shape[1], device=ranking.device) // size
    return (best[..., None] != group).all(1)


def sampled(ranking: Tensor, probs: Tensor, k: int, noise: Noise, dice: Dice) -> Tensor:
    """[T, k]. The best of `log p + Gumbel noise` are a sample of p without replacement.

    An expert whose `ranking` is -inf is never drawn.
    """
    drawn = probs.clamp(min=1e-37).log() + dice.gumbel(probs)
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
