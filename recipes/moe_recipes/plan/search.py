"""Find the fastest parallel layouts that fit, without working out every one in full."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from moe_layers import MoEConfig
from moe_layers.options import ConfigError, value_at
from moe_recipes.hosts.costs import Costs
from moe_recipes.plan import traffic
from moe_recipes.plan.hardware import Hardware
from moe_recipes.plan.step_time import StepTime, Timer
from moe_recipes.plan.table import Built, divisors
from moe_recipes.quiet import quiet
from moe_recipes.recipe.conflicts import check_together, check_totals, require_optional_keys
from moe_recipes.recipe.schema import KEYS, OPTIONAL_KEYS, Parallel, Recipe, Train
from moe_recipes.run.launch import choose_device

RECOMPUTE, SHARD, HOPS = "train.recompute", "train.shard_optimizer", "moe.exchange.ranks_per_node"
CHOSEN_KEYS = (*(key for key in KEYS if key.startswith("parallel.")), HOPS, RECOMPUTE, SHARD)


class Choice(NamedTuple):
    """A recipe on one layout, with its estimates."""

    recipe: Recipe
    time: StepTime
    costs: Costs


class Search:
    """The layouts of one model on some hardware.

    A split is a choice of data, expert, tensor, expert-tensor, context and pipeline ranks. Its
    variants differ in interleaving, recomputation and the optimizer's sharding.

    Args:
        recipe: the model, on one rank.
        built: from that recipe.
        hardware: all of whose devices are used.
        fixed: the values of those `CHOSEN_KEYS` that must stay.

    Raises:
        ConfigError: if the host refuses the recipe even on one rank.
    """

    def __init__(
        self, recipe: Recipe, built: Built, hardware: Hardware, fixed: Mapping[str, Any]
    ) -> None:
        self._recipe, self._built, self._hardware, self._fixed = recipe, built, hardware, fixed
        self._timer = Timer(recipe, built, hardware)
        self._experts = math.gcd(*(layer.num_experts for layer in recipe.moe_layers)) or 1
        self._with_hops = functools.cache(self._with_hops_anew)
        # The recipe's own values come first, and win a tie.
        switched = [
            replace(recipe, train=replace(recipe.train, recompute=recompute, shard_optimizer=shard))
            for recompute in self._switch(RECOMPUTE)
            for shard in self._switch(SHARD)
        ]
        if refusal := self._refusal(recipe, rehearses=bool(recipe.host_args)):
            raise ConfigError(refusal)
        self._trains = [
            one.train for one in switched if not self._refusal(one, bool(recipe.host_args))
        ]
        self._leanest = max(self._trains, key=lambda one: (one.recompute, one.shard_optimizer))
        self._quickest = max(self._trains, key=lambda one: (not one.recompute, one.shard_optimizer))
        self._has_hops = recipe.moe and not self._refusal(replace(recipe, moe=self._with_hops(1)))

    def fastest(self) -> Iterator[Choice]:
        """Yield each split that fits and that `train` accepts, in its best variant, best first."""
        # A split enters with a time that no variant beats, and again with each variant's own.
        order = itertools.count()
        queue: list[tuple[float, int, int, Recipe, StepTime | None]] = []
        for number, split in enumerate(self._splits()):
            for recipe in self._routes(split, self._quickest):
                time = self._timer.time(recipe)
                least = time.step - time.bubble - time.to_stages
                queue.append((least, next(order), number, recipe, None))
        heapq.heapify(queue)
        done = set()
        while queue:
            _, _, number, recipe, exact = heapq.heappop(queue)
            if number in done:
                continue
            if exact:
                costs = self._timer.estimate(recipe).costs()
                if costs.memory <= self._hardware.usable and not self._refusal(recipe, True):
                    done.add(number)
                    yield Choice(recipe, exact, costs)
                continue
            trains = [one for one in self._trains if self._fits(replace(recipe, train=one))]
            if not trains or self._refusal(recipe):
                continue
            for chunks, train in itertools.product(self._interleavings(recipe.parallel), trains):
                parallel = replace(recipe.parallel, virtual_pipeline=chunks)
                time = self._timer.time(variant := replace(recipe, parallel=parallel, train=train))
                heapq.heappush(queue, (time.step, next(order), number, variant, time))

    def smallest(self) -> Choice | None:
        """Return the layout that needs least memory, or None if `train` accepts none at all."""
        lean = (next(self._routes(split, self._leanest)) for split in self._splits())
        sized = [(self._timer.estimate(recipe).costs(), recipe) for recipe in lean]
        for costs, recipe in sorted(sized, key=lambda one: (one[0].memory, one[0].sent)):
            if not self._refusal(recipe, rehearses=True):
                return Choice(recipe, self._timer.time(recipe), costs)
        return None

    def has_room(self) -> bool:
        """Return whether any layout fits."""
        lean = (next(self._routes(split, self._leanest)) for split in self._splits())
        return any(self._fits(recipe) and not self._refusal(recipe) for recipe in lean)

    def obstacle(self) -> str | None:
        """Return why the plainest split is refused, or None if the devices have no split."""
        if (plainest := next(self._all_splits(), None)) is None:
            return None
        return self._refusal(replace(self._recipe, parallel=plainest), rehearses=True)

    def _switch(self, key: str) -> list[bool]:
        own = value_at(self._recipe, key)
        return [own] if key in self._fixed else [own, not own]

    def _sizes(self, name: str, possible: Iterable[int]) -> list[int]:
        key = f"parallel.{name}"
        if key in self._fixed:
            return [self._fixed[key]]
        if key in OPTIONAL_KEYS and key not in self._built.host.optional_keys:
            return [1]
        return [size for size in possible if size <= (KEYS[key].rule.at_most or size)]

    def _splits(self) -> Iterator[Parallel]:
        """Those that can be estimated. Fixed keys may leave a rank without a layer or an expert."""
        layers = self._recipe.model.layers
        for one in self._all_splits():
            if one.chunks <= layers and self._experts % one.expert == 0:
                yield one

    def _all_splits(self) -> Iterator[Parallel]:
        """Each has its least interleaving. Only what is quick to see is ruled out here."""
        recipe, devices, nodes = self._recipe, self._hardware.devices, self._hardware.nodes
        sizes, moe = divisors(devices), recipe.moe
        experts, chunks = self._experts, self._sizes("virtual_pipeline", [1])[0]
        stages = [size for size in sizes if (chunks > 1) < size <= recipe.model.layers]
        hidden = moe.hidden_dim if moe else 1
        of_experts = list(
            itertools.product(
                self._sizes("expert", (size for size in sizes if experts % size == 0)),
                self._sizes("expert_tensor", (size for size in sizes if hidden % size == 0)),
            )
        )
        for pipeline, tensor, context in itertools.product(
            self._sizes("pipeline", stages),
            self._sizes("tensor", sizes),
            self._sizes("context", sizes),
        ):
            data, rest = divmod(devices, pipeline * tensor * context)
            if rest or recipe.train.micro_batches % data or data not in self._sizes("data", [data]):
                continue
            for expert, split in of_experts:
                if devices // pipeline % (expert * split):
                    continue
                if moe and split != tensor and not self._built.host.splits_sequences:
                    continue  # its tensor ranks split nothing but the experts
                named = split if moe or "parallel.expert_tensor" in self._fixed else None
                yield Parallel(data, expert, tensor, named, pipeline, nodes, chunks, context)

    def _interleavings(self, parallel: Parallel) -> list[int]:
        layers, stages = self._built.outline.depth, parallel.pipeline
        can = stages > 1 and self._recipe.train.micro_batches % (stages * parallel.data_size) == 0
        return self._sizes("virtual_pipeline", range(1, (layers // stages if can else 1) + 1))

    def _routes(self, parallel: Parallel, train: Train) -> Iterator[Recipe]:
        """The recipe with an all-to-all of one hop; and of two, if that spans whole nodes."""
        recipe = replace(self._recipe, parallel=parallel, train=train)
        yield recipe
        group = traffic.groups_of(parallel, self._built.host.splits_sequences).exchange
        near = traffic.in_one_node(group, self._hardware.per_node)
        fills_nodes = near * group.stride == self._hardware.per_node and 1 < near < group.size
        if fills_nodes and self._has_hops and HOPS not in self._fixed:
            yield replace(recipe, moe=self._with_hops(near))

    def _with_hops_anew(self, ranks: int) -> MoEConfig:
        moe = self._recipe.moe
        assert moe is not None
        return replace(moe, exchange=replace(moe.exchange, ranks_per_node=ranks))

    def _fits(self, recipe: Recipe) -> bool:
        return self._timer.estimate(recipe).costs().memory <= self._hardware.usable

    def _refusal(self, recipe: Recipe, rehearses: bool = False) -> str | None:
        """Why `train` would refuse it. Only a rehearsal finds `host_args` that do not suit it."""
        host, vocab_size = self._built.host, self._built.vocab_size
        try:
            require_optional_keys(recipe, host.optional_keys)
            host.check(recipe)
            check_totals(recipe)
            check_together(recipe)
            if rehearses:
                command = host.command(recipe, choose_device(recipe, must_fit=False), vocab_size)
                with quiet():
                    host.rehearse(recipe, command, vocab_size)
        except ConfigError as error:
            return str(error)
        return None
