"""The router's losses, unweighted, over real tokens alone. T tokens, E experts.

Where a batch is cut along its sequences (`groups.sequence`), each rank's loss is its share of the
whole batch's.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moe_layers.config import Losses
from moe_layers.kernels.ops.router import balance_loss
from moe_layers.kernels.plans.experts import count_per_expert
from moe_layers.parallel.groups import Group, size_of
from moe_layers.parallel.shared_tokens import summed
from moe_layers.routing.route import LossInputs, Route, without_padding
from moe_layers.routing.router import Router


def router_losses(router: Router, route: Route, shape: Sequence[int]) -> dict[str, Tensor]:
    """By the names of `Losses`: the balance loss, and the others that have a weight.

    `shape` is that of the batch; its last dimension runs along a sequence.
    """
    config, group, evidence = router.config, router.groups.sequence, route.evidence
    assert evidence is not None
    weights = config.losses
    counted = evidence.choices[:, :1] if weights.counting == "first" else evidence.choices
    load = summed(_own_load(router, route, counted), group)
    probs = without_padding(route.probs, route.padding)
    prob_sums = probs.sum(0)

    # The fused balance loss needs neither of these, and on a GPU each step of theirs is a launch.
    if route.fused_load is None or weights.global_batch or weights.z:
        tokens = (load.sum() // counted.shape[1]).clamp(min=1)
        mean_probs = prob_sums / tokens
    if route.fused_load is None:
        losses = {"balance": _balance(load, mean_probs)}
    else:
        losses = {"balance": balance_loss(load, prob_sums, counted.shape[1])}
    if weights.sequence:
        losses["sequence"] = _within_sequences(counted, probs, shape, group)
    if weights.global_batch and router.balancing is not None:
        so_far = router.balancing.load_so_far(load, mean_probs)
        losses["global_batch"] = _balance(so_far, mean_probs)
    if weights.load_importance:
        losses["load_importance"] = _load_importance(route, evidence, config.noise.logits, group)
    if route.log_partition is not None:
        losses["z"] = route.sum_over_real_tokens(route.log_partition.square()) / tokens
    return losses


def _own_load(router: Router, route: Route, counted: Tensor) -> Tensor:
    """[E]: how often this rank's `counted` choices name each expert."""
    if router.config.losses.counting == "all":
        if route.fused_load is not None:
            return route.fused_load
        if not (router.is_steered or router.replays_top_k):
            return route.demand
    return count_per_expert(counted, router.config.num_experts)


def weighted_sum(losses: dict[str, Tensor], weights: Losses) -> Tensor:
    first, *rest = [getattr(weights, name) * loss for name, loss in losses.items()]
    total: Tensor = sum(rest, first)
    return total


def _balance(load: Tensor, mean_probs: Tensor) -> Tensor:
    """`E * sum(share of assignments * mean probability)`, which is 1 at an even load."""
    share = load.to(mean_probs.dtype) / load.sum(-1, keepdim=True).clamp(min=1)
    return load.shape[-1] * (share * mean_probs).sum(-1)


def _within_sequences(counted: Tensor, probs: Tensor, shape: Sequence[int], group: Group) -> Tensor:
    """The mean over the sequences that have real tokens."""
    sequences, length = math.prod(shape[:-1]), shape[-1] if shape else 1
    k, count = counted.shape[1], probs.shape[1]
    asked = counted.reshape(sequences, length * k)
    load = asked.new_zeros(sequences, count + 1).scatter_add(1, asked, torch.ones_like(asked))
    load = summed(load[:, :count], group)
    tokens = load.sum(1, keepdim=True) // k
    mean_probs = probs.view(sequences, length, count).sum(1) / tokens.clamp(min=1)
    return _balance(load, mean_probs).sum() / (tokens > 0).sum().clamp(min=1)


def _load_importance(route: Route, evidence: LossInputs, noise: float, group: Group) -> Tensor:
    """The mean of two squared coefficients of variation over the experts (Riquelme et al., 2021).

    Importance sums probabilities. Load sums each token's chance of reaching the top k if its
    noise for that expert were drawn again.
    """
    clean, k = evidence.clean_logits, evidence.choices.shape[1]
    threshold = evidence.noisy_logits.topk(k).values[:, -1:]
    chance = (1 + torch.erf((clean - threshold) / (noise * math.sqrt(2)))) / 2
    own = route.sum_over_real_tokens(torch.stack([clean.softmax(-1), chance], 1))
    whole = own - own.detach() + summed(own.detach(), group)
    spread = whole.var(1, correction=min(clean.shape[1] - 1, 1))
    loss = (spread / whole.mean(1).square().clamp(min=1e-10)).mean()
    # This rank's gradient is its share already, and the value must be so too.
    return loss - loss.detach() + loss.detach() / size_of(group)
