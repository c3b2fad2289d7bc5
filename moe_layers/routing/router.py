"""The router: T tokens of width D choose k of E experts."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_layers.config import MoEConfig
from moe_layers.kernels.exporting import exporting
from moe_layers.kernels.ops import router as fused
from moe_layers.kernels.precision import no_autocast
from moe_layers.parallel.groups import Groups
from moe_layers.routing import choices, noise, scores
from moe_layers.routing.balancing import Balancing
from moe_layers.routing.capacity import Limit
from moe_layers.routing.logits import Cosine, linear
from moe_layers.routing.noise import Dice
from moe_layers.routing.route import Evidence, Route, count_per_expert


class Router(nn.Module):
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
        self._dice = Dice(groups)
        self.is_steered = routing.balancing_bias or routing.groups > 1
        self._samples = "sampled" in (config.noise.first_expert, config.noise.second_expert)
        self._renormalizes_first = config.renormalizes and not routing.renormalize_after_drop

    def forward(
        self, x: Tensor, padding: Tensor | None = None, replay: Tensor | None = None
    ) -> Route:
        config, kind = self.config, self.config.routing.score
        dice = self._dice if self.training else None
        with no_autocast(x.device):
            logits = clean = self._logits(x, padding, dice)
            if dice and config.noise.logits:
                logits = clean + config.noise.logits * dice.normal(clean)
            if replay is None and self._fuses(logits, dice):
                route = self._fused(logits, padding)
            else:
                route = self._in_steps(logits, padding, dice, replay)
            if self.balancing is not None:
                self.balancing.count(route.demand)
            counted = route.experts
            if self.is_steered:
                counted = self._real(logits.detach().topk(config.top_k).indices, padding)
            z = scores.log_partition(logits, route.probs, kind) if config.losses.z else None
            route = route._replace(log_partition=z, evidence=Evidence(counted, clean, logits))
            return self._weigh_and_drop(route, dice, replay)

    def _fuses(self, logits: Tensor, dice: Dice | None) -> bool:
        config, routing = self.config, self.config.routing
        plain = routing.score in ("softmax", "cosine") and not self.is_steered
        return (
            plain
            and not (dice and self._samples)
            and not exporting()
            and fused.is_available(config.backend, logits.device, logits.dtype, config.num_experts)
        )

    def _fused(self, logits: Tensor, padding: Tensor | None) -> Route:
        k = self.config.top_k
        probs, experts, weights, demand = fused.route(logits, padding, k, self._renormalizes_first)
        return Route(experts, weights, probs, None, demand, padding)

    def _in_steps(
        self, logits: Tensor, padding: Tensor | None, dice: Dice | None, replay: Tensor | None
    ) -> Route:
        config, kind = self.config, self.config.routing.score
        of_all = scores.score(logits, kind)
        experts = self._choose(of_all, dice)
        if replay is not None:
            experts = choices.replayed(replay, self._is_missing(replay), experts)
        weights = scores.of_choices(of_all, experts, kind)
        if self._renormalizes_first:
            weights = scores.normalized(weights)
        experts = self._real(experts, padding)
        demand = count_per_expert(experts, config.num_experts)
        return Route(experts, weights, of_all.probs, None, demand, padding)

    def _logits(self, x: Tensor, padding: Tensor | None, dice: Dice | None) -> Tensor:
        if dice and self.config.noise.jitter:
            x = noise.jittered(x, self.config.noise.jitter, dice)
        if self.cosine is None:
            return linear(x, self.weight, self.bias, padding)
        logits: Tensor = self.cosine(x, self.weight, padding)
        return logits if self.bias is None else logits + self.bias

    def _choose(self, of_all: scores.Scores, dice: Dice | None) -> Tensor:
        config, k = self.config, self.config.top_k
        ranking = of_all.ranking.detach()
        if self.balancing is not None and self.balancing.bias is not None:
            ranking = ranking + self.balancing.bias
        if config.routing.groups > 1:
            barred = choices.outside_best_groups(ranking, config.routing, k)
            ranking = ranking.masked_fill(barred, -torch.inf)
        if dice and self._samples:
            return choices.sampled(ranking, of_all.probs.detach(), k, config.noise, dice)
        return ranking.topk(k).indices

    def _is_missing(self, replay: Tensor) -> Tensor:
        return (replay < 0) | (replay >= self.config.num_experts)

    def _real(self, experts: Tensor, padding: Tensor | None) -> Tensor:
        none = self.config.num_experts
        return experts if padding is None else experts.masked_fill(padding[:, None], none)

    def _weigh_and_drop(self, route: Route, dice: Dice | None, replay: Tensor | None) -> Route:
        config, none = self.config, self.config.num_experts
        experts, weights, overflow = route.experts, route.scores, None
        if dice and config.noise.second_expert == "random":
            experts = experts.masked_fill(noise.skipped_at_random(weights, dice), none)
        skipped = experts == none if replay is not None else False
        if self._limit is not None:
            k = config.top_k
            places = self._limit.places(route.demand.sum() // k, k, self.training)
            overflow = self._limit.overflow(
                experts, weights.detach(), route.probs.detach(), places, dice
            )
            experts = experts.masked_fill(overflow, none)
        if replay is not None:  # the steps above still ran, to draw the same random numbers
            missing = self._is_missing(replay)
            if overflow is not None:
                overflow = missing.masked_fill(torch.as_tensor(skipped), False)
            experts = route.experts.masked_fill(missing, none)
        if config.renormalizes and not self._renormalizes_first:
            weights = scores.normalized(weights.masked_fill(experts == none, 0))
        if config.routing.scale != 1:
            weights = weights * config.routing.scale
        rate = config.noise.output_masking
        mask = noise.output_mask(weights, rate, dice) if rate else None
        return route._replace(
            experts=experts, scores=weights, overflow=overflow, output_weights=mask
        )
