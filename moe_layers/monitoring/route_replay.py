"""Routing replay for `moe-layers verify`. T tokens, E experts, k choices per token.

Two parallel layouts round differently, so a token whose scores nearly tie may choose other experts
in each. The run under test therefore records its routes, and is otherwise left alone. The reference
run, on one process, takes a recorded choice in place of its own only at such a near tie. Any other
difference stays, and shows in the gradients.
"""

import functools
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_layers.attention.module import SparseAttention
from moe_layers.config import Routing
from moe_layers.layer import MoE, MoEOutput
from moe_layers.monitoring.choice_replay import ChoiceReplay, Choices
from moe_layers.routing import choices
from moe_layers.routing.route import Route

NEAR_TIE = 1e-4  # two scores nearly tie within this share of the microbatch's largest
_RECORDED, _TO_REPLAY, _TIES = "routes", "routes-to-replay", "replayed-ties"


class _Decisions(NamedTuple):
    """One call of a router. T may be several dimensions, the last of them along the sequence."""

    logits: Tensor  # [T, E]
    ranking: Tensor  # [T, E] the scores with the balancing bias
    wanted: Tensor  # [T, k] the choices before the capacity limit
    kept: Tensor  # [T, k] the same, with E for each dropped one
    counted: Tensor  # [T, k] the choices that the balance loss counts


class RouteReplay:
    """Records the routes of a model's `MoE` layers, or replays them at near ties.

    A host makes one before the first step of a run that dumps its gradients. It replays if
    `replay_from` was called for `folder`, and records otherwise.

    Args:
        model: this rank's model. Each call of a layer must be a whole microbatch, with the sequence
            as its last dimension of tokens, or an equal part of it along that dimension.
        folder: the folder of the gradient dump.
        parts: into how many equal parts of a sequence a call's tokens fall; 2 on a context rank.
    """

    def __init__(self, model: nn.Module, folder: Path, parts: int = 1) -> None:
        self._folder, self._ties, self._parts = folder, 0, parts
        self._calls: list[tuple[Tensor, ...]] = []
        self._recording = _Recording(folder, 1) if (folder / _TO_REPLAY).is_symlink() else None
        for layer in (module for module in model.modules() if isinstance(module, MoE)):
            layer.register_forward_hook(self._after_forward, with_kwargs=True)
        self._blocks = ChoiceReplay()
        self._blocks.recorded = self._recording.blocks if self._recording else None
        for module in model.modules():
            if isinstance(module, SparseAttention):
                module.choice_hook = self._blocks.choose

    def end_step(self, step: int, rank: int) -> None:
        """Call it on every rank after the backward passes of each `step`, which counts from 1."""
        if self._recording is None:
            (self._folder / _RECORDED).mkdir(parents=True, exist_ok=True)
            torch.save(self._calls, self._folder / _RECORDED / f"step{step}-rank{rank}.pt")
            torch.save(self._blocks.calls, self._folder / _RECORDED / f"blocks{step}-rank{rank}.pt")
            self._calls, self._blocks.calls = [], []
        else:
            (self._folder / _TIES).write_text(str(self._ties + self._blocks.ties))
            self._recording = _Recording(self._folder, step + 1)
            self._blocks.recorded = self._recording.blocks

    def _after_forward(
        self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: MoEOutput
    ) -> MoEOutput | None:
        if not layer.training or not out.hidden.numel():
            return None
        own, shape = _decisions(layer, out.route), out.hidden.shape[:-1] or (1,)
        if self._recording is None:
            pieces = (one.unflatten(0, shape).chunk(self._parts, -2) for one in own)
            self._calls += zip(*pieces, strict=True)
            return None
        recorded = self._recording.closest(own.logits.unflatten(0, shape))
        if recorded is None:
            return None
        merged = _merge_near_ties(own, recorded, layer.config.routing)
        tipped = ((merged.wanted != own.wanted) | (merged.counted != own.counted)).any(1)
        if not tipped.any():
            return None
        self._ties += int(tipped.sum()) * torch.is_grad_enabled()  # once under recomputation
        if layer.router.balancing is not None:
            layer.router.balancing.count(-out.route.demand)  # this first result is thrown away
        experts = merged.wanted.to(out.hidden.device)
        with layer.router.register_forward_hook(functools.partial(_drop_and_count, merged)):
            replayed: MoEOutput = layer.forward(*args, **kwargs | {"experts": experts})
        return replayed


def replay_from(recorded: Path, folder: Path) -> None:
    """Make the run that will dump into `folder` replay the routes of the dump in `recorded`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _TO_REPLAY).symlink_to((recorded / _RECORDED).absolute())


def replayed_ties(folder: Path) -> int | None:
    """Return how often a token took a recorded choice in this run; None if it had no replay."""
    return int((folder / _TIES).read_text()) if (folder / _TIES).exists() else None


class _Recording:
    """All ranks' calls in one step. They are found by content, whichever rank made them."""

    def __init__(self, folder: Path, step: int) -> None:
        self._calls: dict[torch.Size, list[_Decisions]] = defaultdict(list)
        for path in sorted((folder / _TO_REPLAY).glob(f"step{step}-rank*.pt")):
            for call in map(_Decisions._make, torch.load(path, mmap=True, weights_only=True)):
                self._calls[call.logits.shape].append(call)
        self.blocks = [
            Choices(*call)
            for path in sorted((folder / _TO_REPLAY).glob(f"blocks{step}-rank*.pt"))
            for call in torch.load(path, weights_only=True)
        ]
        self._signatures = {
            shape: torch.stack([_signature(call.logits) for call in calls])
            for shape, calls in self._calls.items()
        }

    def closest(self, logits: Tensor) -> _Decisions | None:
        """The calls that together come closest to `logits` [..., sequence, E], flat as [T, ...]."""
        best, least = [], math.inf
        for shape, calls in self._calls.items():
            *batch, length, experts = shape
            if [*logits.shape[:-2], logits.shape[-1]] != [*batch, experts]:
                continue
            if logits.shape[-2] % length:
                continue
            parts = torch.stack([_signature(part) for part in logits.split(length, -2)])
            distances, places = (parts[:, None] - self._signatures[shape]).abs().sum(2).min(1)
            if (distance := float(distances.max())) < least:
                best, least = [calls[place] for place in places.tolist()], distance
        joined = [torch.cat(parts, -2).flatten(0, -2) for parts in zip(*best, strict=True)]
        return _Decisions(*joined) if best else None


def _signature(logits: Tensor) -> Tensor:
    """[E]. The weights tell the same tokens in another order apart."""
    flat = logits.flatten(0, -2).double()
    return torch.linspace(0, 2, len(flat) + 1, dtype=flat.dtype)[1:] @ flat / len(flat)


@torch.no_grad()
def _decisions(layer: MoE, route: Route) -> _Decisions:
    config, balancing, evidence = layer.config, layer.router.balancing, route.evidence
    assert evidence is not None
    logits, wanted = evidence.noisy_logits, route.experts
    ranking = choices.score(logits, config.routing.score).ranking
    if balancing is not None and balancing.bias is not None:
        ranking = ranking + balancing.bias
    if route.overflow is not None:  # a dropped choice no longer names its expert
        steered = _eligible(ranking, config.routing, config.top_k).topk(config.top_k).indices
        before = steered if layer.router.is_steered else evidence.choices
        wanted = torch.where(route.overflow, before, wanted)
    parts = (logits, ranking, wanted, route.experts, evidence.choices)
    return _Decisions(*(part.detach().to("cpu", copy=True) for part in parts))


def _eligible(ranking: Tensor, routing: Routing, k: int) -> Tensor:
    if routing.groups == 1:
        return ranking
    return ranking.masked_fill(choices.outside_best_groups(ranking, routing, k), -torch.inf)


def _merge_near_ties(own: _Decisions, recorded: _Decisions, routing: Routing) -> _Decisions:
    """`own`, with the recorded choices of the tokens at which a near tie went the other way."""
    ties = _near_ties(own.ranking, own.wanted, recorded.ranking, recorded.wanted, routing)
    wanted = torch.where(ties, recorded.wanted, own.wanted)
    # Such a token also moves the others in the queues of the experts that it left and joined.
    moved = wanted != own.wanted
    requeued = torch.isin(wanted, torch.cat([wanted[moved], own.wanted[moved]]))
    kept = torch.where(requeued & (wanted == recorded.wanted), recorded.kept, own.kept)
    counted = wanted
    if routing.balancing_bias or routing.groups > 1:  # the loss then counts the plain top k
        ties = _near_ties(own.logits, own.counted, recorded.logits, recorded.counted, Routing())
        counted = torch.where(ties, recorded.counted, own.counted)
    return own._replace(wanted=wanted, kept=kept, counted=counted)


def _near_ties(
    ranking: Tensor, chosen: Tensor, other_ranking: Tensor, other_chosen: Tensor, routing: Routing
) -> Tensor:
    """[T, 1] bool: both runs have the same scores, and each chose their top k, within NEAR_TIE."""
    k, last = chosen.shape[1], ranking.shape[1] - 1
    gaps = [ranking - other_ranking]
    for values, picked in ((ranking, chosen), (other_ranking, other_chosen)):
        eligible = _eligible(values, routing, k)
        gaps.append(eligible.topk(k).values - eligible.gather(1, picked.clamp(max=last)))
    real = (chosen <= last) & (other_chosen <= last)
    close = torch.cat(gaps, 1).abs() <= NEAR_TIE * ranking.abs().max()
    return torch.cat([real, close], 1).all(1, keepdim=True)


def _drop_and_count(merged: _Decisions, router: Any, _: Any, route: Route) -> Route:
    """A hook for what `experts=` cannot say: which choices are dropped, and which are counted."""
    assert route.evidence is not None
    config, kept = router.config, merged.kept.to(route.experts.device)
    weights, dropped = route.scores, kept != route.experts
    if config.renormalizes and config.routing.renormalize_after_drop:
        logits, routing = route.evidence.noisy_logits, config.routing
        weights = choices.renormalized_after_drop(logits, kept, routing.score) * routing.scale
    return route._replace(
        experts=kept,
        scores=weights,
        overflow=None if route.overflow is None else dropped,
        evidence=route.evidence._replace(choices=merged.counted.to(kept.device)),
    )
