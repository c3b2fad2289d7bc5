"""An estimate of the time of one training step, on any parallel layout of a model."""

from typing import NamedTuple

from moe_recipes.hosts.costs import Estimate, Stage
from moe_recipes.hosts.flops import layer_flops, output_flops
from moe_recipes.plan import traffic
from moe_recipes.plan.hardware import Hardware
from moe_recipes.plan.table import Built
from moe_recipes.recipe.schema import Recipe


class StepTime(NamedTuple):
    """In seconds, for the mean rank. The parts add up to the step."""

    compute: float
    bubble: float  # waiting for other pipeline stages
    within_nodes: float
    between_nodes: float
    # Of the last two, what goes to neighbouring stages. It depends on the interleaving.
    to_stages: float

    @property
    def step(self) -> float:
        """The whole step."""
        return self.compute + self.bubble + self.within_nodes + self.between_nodes


class _OfStage(NamedTuple):
    compute: float
    within_nodes: float
    between_nodes: float
    to_stages: float
    once: float  # what follows the last microbatch, and so does not hold up the pipeline


class Timer:
    """Estimates step times of the model that was `built` from `recipe`, on this `hardware`."""

    def __init__(self, recipe: Recipe, built: Built, hardware: Hardware) -> None:
        self._built, self._hardware = built, hardware
        of_layers = layer_flops(recipe)
        self._flops = [of_layers[kind.example] for kind in built.outline.kinds]
        self._output = (1 + recipe.model.mtp_layers) * output_flops(recipe, built.vocab_size)

    def estimate(self, recipe: Recipe) -> Estimate:
        """Return the bytes of `recipe`, which is the same model on some layout."""
        return Estimate(recipe, self._built.host, self._built.outline, self._built.vocab_size)

    def time(self, recipe: Recipe) -> StepTime:
        """Return the step time of `recipe`, which is the same model on some layout."""
        parallel, outline, estimate = recipe.parallel, self._built.outline, self.estimate(recipe)
        splits, per_node = self._built.host.splits_sequences, self._hardware.per_node
        groups = traffic.groups_of(parallel, splits)
        leaving = [traffic.leaving_a_ring(group, per_node) for group in groups[:5]]
        hops = recipe.moe.exchange.ranks_per_node if recipe.moe else None
        exchanges = [
            traffic.exchanged(kind.moe, hops, parallel, splits, per_node, estimate.number_bytes)
            if kind.moe
            else (0.0, 0.0)
            for kind in outline.kinds
        ]
        stages = [
            (self._of_stage(recipe, estimate, stage, leaving, exchanges), count)
            for stage, count in outline.distinct_stages(parallel)
        ]
        compute, within, between, to_stages, _ = (
            sum(one[part] * count for one, count in stages) / parallel.pipeline for part in range(5)
        )
        paced = [(sum(one[:3]) - one.once, count) for one, count in stages]
        slowest, whole = max(paced)[0], sum(seconds * count for seconds, count in paced)
        # The slowest stage sets the pace. Filling and draining takes one microbatch through a
        # chunk of each other stage, and interleaved chunks wait for the deepest of them.
        filling = (whole - slowest) / estimate.microbatches / parallel.virtual_pipeline
        if parallel.virtual_pipeline > 1:
            filling *= -(-outline.depth // parallel.chunks) * parallel.chunks / outline.depth
        bubble = max(slowest - whole / parallel.pipeline, 0.0) + filling
        return StepTime(compute, bubble, within, between, to_stages)

    def _of_stage(
        self,
        recipe: Recipe,
        estimate: Estimate,
        stage: Stage,
        leaving: list[float],
        exchanges: list[tuple[float, float]],
    ) -> _OfStage:
        hardware, parallel = self._hardware, recipe.parallel
        near_rate, far_rate = hardware.within_nodes * 1e9, hardware.between_nodes * 1e9
        sent = estimate.sent(stage)
        if parallel.virtual_pipeline > 1:  # it sends while it computes, except to fill and drain
            exposed = (parallel.chunks - 1) / (parallel.virtual_pipeline * estimate.microbatches)
            sent = sent._replace(pipeline=sent.pipeline * min(exposed, 1))
        near = [size * (1 - share) / near_rate for size, share in zip(sent, leaving, strict=True)]
        far = [size * share / far_rate for size, share in zip(sent, leaving, strict=True)]
        within, between, tokens = sum(near), sum(far), estimate.passes * estimate.tokens
        for count, (inside, outside) in zip(stage.layers, exchanges, strict=True):
            within += count * tokens * inside / near_rate
            between += count * tokens * outside / far_rate
        microbatches, update = self._compute(recipe, estimate, stage)
        once = update + sum(near[3:]) + sum(far[3:])
        return _OfStage(microbatches + update, within, between, near[2] + far[2], once)

    def _compute(self, recipe: Recipe, estimate: Estimate, stage: Stage) -> tuple[float, float]:
        """The seconds of all microbatches, and of the optimizer."""
        split = 1 if self._built.host.splits_sequences else recipe.parallel.tensor
        flops = sum(
            count * (one.dense + one.experts / split)
            for count, one in zip(stage.layers, self._flops, strict=True)
        )
        flops *= 4 / 3 if recipe.train.recompute else 1
        flops += self._output * (stage.number == recipe.parallel.pipeline - 1)
        flops *= estimate.tokens * estimate.microbatches
        # Each pass reads the rank's weights, and backward adds to their gradients. This is what
        # makes many experts with few tokens each slow.
        weight, footprint = estimate.number_bytes, estimate.footprint
        each = estimate.passes * weight + 2 * estimate.microbatches * (footprint.always - weight)
        moved = updated = 0.0
        for _, size, _, sharers in estimate.shards(stage):
            moved += size * each
            updated += size * (footprint.always + 2 * footprint.optimizer) / sharers
        bandwidth = self._hardware.memory_bandwidth * 1e9
        return flops / (self._hardware.tflops * 1e12) + moved / bandwidth, updated / bandwidth
