"""The router: T tokens of width D choose k of E experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_layers.config import MoEConfig
from moe_layers.kernels.exporting import exporting
from moe_layers.kernels.ops import router as fused
from moe_layers.kernels.plans.experts import count_per_expert
from moe_layers.kernels.precision import no_autocast
from moe_layers.parallel.groups import Groups
from moe_layers.routing import choices, noise
from moe_layers.routing.balancing import Balancing
from moe_layers.routing.capacity import Limit
from moe_layers.routing.logits import Cosine, linear
from moe_layers.routing.noise import RandomSource
from moe_layers.routing.route import LossInputs, Route


class Router(nn.Module):
    """Scores all experts for each token, takes the top k, and applies the capacity.

    Attributes:
        draw_logits: A host with random generators of its own sets this. Given the [T, E] logits,
            it returns the numbers for `routing.random_logits`.
        on_top_k: A host sets this to be shown each call's [T, k] choices, before any is dropped.
        replays_top_k: Whether a replay stands for those choices, and not for the final ones. The
            capacity then applies again, and the losses count the router's own top k.
    """

    draw_logits: Callable[[Tensor], Tensor] | None = None
    on_top_k: Callable[[Tensor], None] | None = None
    replays_top_k = False

    def __init__(self, config: MoEConfig, groups: Groups, **factory: Any) -> None:
        super().__init__()
        self.config, self.groups = config, groups
        routing, count, capacity = config.routing, config.num_experts, config.capacity
        cosine = routing.score == "cosine"
        width = routing.cosine_dim if cosine else config.model_dim
        self.weight = nn.Parameter(torch.empty(count, width, **factory))
        self.bias = nn.Parameter(torch.empty(count, **factory)) if routing.bias else None
        self.cosine = Cosine(config.model_dim, width, **factory) if cosine else None
        self.balancing = (
            Balancing(config, groups, factory.get("device")) if config.tallies_steps else None
        )
        self._limit = Limit(capacity, count) if capacity and capacity.drop else None
        self.is_steered = routing.balancing_bias or routing.groups > 1
        self._samples = "sampled" in (config.noise.first_expert, config.noise.second_expert)
        self._renormalizes_first = config.renormalizes and not routing.renormalize_after_drop

    def forward(
        self, x: Tensor, padding: Tensor | None = None, replay: Tensor | None = None
    ) -> Route:
        """`x` is [T, D], `padding` [T] bool, and `replay` [T, k] choices that replace our own."""
        config = self.config
        source = RandomSource(self.groups) if self.training else None
        with no_autocast(x.device):
            logits = clean = self._logits(x, padding, source)
            if config.routing.random_logits:
                draw = self.draw_logits or RandomSource(self.groups).normal
                logits = clean = noise.straight_through(draw(clean.detach()), clean)
            if source and config.noise.logits:
                logits = clean + config.noise.logits * source.normal(clean)
            if replay is None and self._fuses(logits, padding, source):
                route = self._fused(logits, padding)
            else:
                route = self._in_steps(logits, padding, source, replay)
            if self.on_top_k is not None:
                self.on_top_k(route.experts)
            if self.balancing is not None:
                self.balancing.count(route.demand)
            assert route.evidence is not None
            choices, _, noisy = route.evidence
            route = route.updated(evidence=LossInputs(choices, clean, noisy))
            return self._weigh_and_drop(route, source, replay)

    @property
    def moves_bias(self) -> bool:
        """Whether a step is to move the balancing bias. A frozen router keeps its choices."""
        routing = self.config.routing
        trains = any(parameter.requires_grad for parameter in self.parameters())
        return routing.balancing_bias and (trains or routing.balance_when_frozen)

    @property
    def _balancing_bias(self) -> Tensor | None:
        return None if self.balancing is None else self.balancing.bias

    def _rule(self) -> fused.Rule:
        routing, k = self.config.routing, self.config.top_k
        return fused.Rule(
            k, "softmax" if routing.score == "cosine" else routing.score, self._renormalizes_first,
            routing.groups, routing.top_groups, choices.group_rank_by(routing, k),
        )  # fmt: skip

    def _fuses(self, logits: Tensor, padding: Tensor | None, source: RandomSource | None) -> bool:
        if (source and self._samples) or exporting() or logits.dtype != torch.float32:
            return False
        config, biased = self.config, self._balancing_bias is not None
        return fused.is_available(
            config.backend,
            logits.device,
            config.num_experts,
            padding is not None,
            biased,
            *self._rule(),
        )

    def _fused(self, logits: Tensor, padding: Tensor | None) -> Route:
        bias = self._balancing_bias
        found = fused.route(logits, padding, None if bias is None else bias.float(), self._rule())
        counted = found.unsteered if self.is_steered else found.experts
        return Route(
            found.experts, found.scores, found.probs,
            found.log_partition if self.config.losses.z else None, found.counts[0], padding,
            LossInputs(counted, logits, logits), fused_load=found.counts[1],
        )  # fmt: skip

    def _in_steps(
        self,
        logits: Tensor,
        padding: Tensor | None,
        source: RandomSource | None,
        replay: Tensor | None,
    ) -> Route:
        config, kind = self.config, self.config.routing.score
        of_all = choices.score(logits, kind)
        experts = self._choose(logits, of_all, source)
        if replay is not None:
            experts = choices.replayed(replay, self._is_missing(replay), experts)
        if self._renormalizes_first or kind == "softmax_after_top_k":
            weights = choices.renormalized(logits, experts, kind)
        else:
            weights = of_all.ranking.gather(1, experts)
        counted = experts = self._real(experts, padding)
        if self.is_steered or (replay is not None and self.replays_top_k):
            counted = self._real(logits.detach().topk(config.top_k).indices, padding)
        z = choices.log_partition(logits, of_all.probs, kind) if config.losses.z else None
        demand = count_per_expert(experts, config.num_experts)
        return Route(
            experts, weights, of_all.probs, z, demand, padding, LossInputs(counted, logits, logits)
        )

    def _logits(self, x: Tensor, padding: Tensor | None, source: RandomSource | None) -> Tensor:
        if source and self.config.noise.jitter:
            x = noise.jittered(x, self.config.noise.jitter, source)
        if self.cosine is None:
            return linear(x, self.weight, self.bias, padding)
        logits: Tensor = self.cosine(x, self.weight, padding)
        return logits if self.bias is None else logits + self.bias

    def _choose(
        self, logits: Tensor, of_all: choices.Scores, source: RandomSource | None
    ) -> Tensor:
        config, k = self.config, self.config.top_k
        # The logits keep an order that scores lose where they saturate or underflow.
        ranking = (of_all.ranking if self.is_steered else logits).detach()
        if self._balancing_bias is not None:
            ranking = ranking + self._balancing_bias
        if config.routing.groups > 1:
            barred = choices.outside_best_groups(ranking, config.routing, k)
            ranking = ranking.masked_fill(barred, -torch.inf)
        if source and self._samples:
            return choices.sampled(ranking, of_all.probs.detach(), k, config.noise, source)
        return ranking.topk(k).indices

    def _is_missing(self, replay: Tensor) -> Tensor:
        return (replay < 0) | (replay >= self.config.num_experts)

    def _real(self, experts: Tensor, padding: Tensor | None) -> Tensor:
        none = self.config.num_experts
        return experts if padding is None else experts.masked_fill(padding[:, None], none)

    def _weigh_and_drop(
        self, route: Route, source: RandomSource | None, replay: Tensor | None
    ) -> Route:
        config, none = self.config, self.config.num_experts
        experts, weights, overflow = route.experts, route.scores, None
        if source and config.noise.second_expert == "random":
            experts = experts.masked_fill(noise.skipped_at_random(weights, source), none)
        queued = experts
        if self._limit is not None:
            k = config.top_k
            places = self._limit.places(route.demand.sum() // k, k, self.training)
            overflow = self._limit.overflow(
                experts, weights.detach(), route.probs.detach(), places, source
            )
            experts = experts.masked_fill(overflow, none)
        if replay is not None and self.replays_top_k:
            experts = experts.masked_fill(self._is_missing(replay), none)
        elif replay is not None:  # the steps above still ran, to draw the same random numbers
            missing = self._is_missing(replay)
            if overflow is not None:
                overflow = missing & (queued < none)
            experts = route.experts.masked_fill(missing, none)
        if config.renormalizes and not self._renormalizes_first:
            assert route.evidence is not None
            logits = route.evidence.noisy_logits
            weights = choices.renormalized_after_drop(logits, experts, config.routing.score)
        if config.routing.scale != 1:
            weights = weights * config.routing.scale
        rate = config.noise.output_masking
        mask = noise.output_mask(weights, rate, source) if rate else None
        return route.updated(
            experts=experts, scores=weights, overflow=overflow, output_weights=mask
        )
