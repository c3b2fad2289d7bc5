"""What a parallel layout costs one rank, from sizes alone. Routing is taken to be even."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from moe_layers import MoEConfig
from moe_recipes.hosts.interface import Host, Weight
from moe_recipes.recipe.schema import Parallel, Recipe


class Costs(NamedTuple):
    """In bytes, on the pipeline stage that needs most memory."""

    state: float  # weights, gradients and the optimizer's
    activations: float  # kept for backward
    tokens: float  # sent in a step: the all-to-alls to and from experts
    gradients: float  # ... the gradients' all-reduce, and a sharded optimizer's all-gather
    other: float  # ... between tensor or context ranks, and to neighbouring stages

    @property
    def memory(self) -> float:
        """All the bytes that the rank holds."""
        return self.state + self.activations

    @property
    def sent(self) -> float:
        """All the bytes that the rank sends in a step."""
        return self.tokens + self.gradients + self.other


def in_units(size: float) -> str:
    """Return a number of bytes as people read it, such as `1.5 GiB`."""
    power = min(max((int(size).bit_length() - 1) // 10, 0), 4)
    return f"{size / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}" if size else "0"


@functools.cache
def chance_of_a_hit(experts: int, held: int, choices: int) -> float:
    """Return the chance that any of a token's `choices` among `experts` is one of those `held`."""
    return 1 - math.comb(experts - held, choices) / math.comb(experts, choices)


def all_reduce(size: float, ranks: int) -> float:
    """Return the bytes that each of the `ranks` sends in a ring all-reduce of `size` bytes."""
    return 2 * size * (ranks - 1) / ranks


class Sent(NamedTuple):
    """The bytes that a rank sends in a step, apart from the experts' tokens, by who gets them."""

    tensor: float
    context: float
    pipeline: float
    dense_gradients: float  # with a sharded optimizer's all-gather
    expert_gradients: float


class Layer(NamedTuple):
    """A kind of layer."""

    example: int  # the first such layer, counted over all stacks
    is_sparse: bool
    crosses: bool  # whether it attends to an encoder too
    moe: MoEConfig | None


class Stage(NamedTuple):
    """What a pipeline stage holds."""

    number: int
    layers: tuple[int, ...]  # how many of each of `Outline.kinds`
    parameters: tuple[tuple[str | None, int], ...]  # by what splits them


class Outline:
    """What all parallel layouts of the model in `recipe` share. `weights` are its host's."""

    def __init__(self, recipe: Recipe, weights: list[Weight]) -> None:
        model, configs, sparse = recipe.model, iter(recipe.moe_layers), recipe.attention
        layers = [
            (at, crosses, next(configs) if at in routed else None, False)
            for depth, crosses in ((model.encoder_layers, False), (model.layers, recipe.translates))
            for routed in [set(model.moe_positions(depth) if recipe.moe else ())]
            for at in range(depth)
        ]
        self.depth = len(layers)  # without the layers of multi-token prediction
        layers += [(model.layers, False, recipe.mtp_moe, True)] * model.mtp_layers
        found: dict[tuple[object, ...], Layer] = {}
        examples = []
        for number, (at, crosses, moe, predicts) in enumerate(layers):
            is_sparse = sparse is not None and (sparse.layers is None or at in sparse.layers)
            layer = Layer(number, is_sparse, crosses, moe)
            examples.append(found.setdefault((*layer[1:], predicts), layer).example)
        self.kinds, self._examples, self._weights = [*found.values()], examples, weights
        self._stages: dict[tuple[int, int], list[Stage]] = {}
        self._distinct: dict[tuple[int, int], list[tuple[Stage, int]]] = {}

    def stages(self, parallel: Parallel) -> list[Stage]:
        """Return the pipeline stages of a `parallel` layout."""
        if (key := (parallel.pipeline, parallel.virtual_pipeline)) not in self._stages:
            self._stages[key] = self._cut(parallel)
        return self._stages[key]

    def distinct_stages(self, parallel: Parallel) -> list[tuple[Stage, int]]:
        """Return the first of each set of equal stages, which is its fullest, and their number."""
        if (key := (parallel.pipeline, parallel.virtual_pipeline)) not in self._distinct:
            equal: dict[tuple[object, ...], list[Stage]] = {}
            for stage in self.stages(parallel):
                ends = stage.number == 0, stage.number == parallel.pipeline - 1
                equal.setdefault((*stage[1:], *ends), []).append(stage)
            self._distinct[key] = [(stages[0], len(stages)) for stages in equal.values()]
        return self._distinct[key]

    def _cut(self, parallel: Parallel) -> list[Stage]:
        last = parallel.pipeline - 1
        stage_of = [
            chunk % parallel.pipeline
            for chunk, depth in enumerate(parallel.depths(self.depth))
            for _ in range(depth)
        ] + [last] * (len(self._examples) - self.depth)
        layers = Counter(zip(stage_of, self._examples, strict=True))
        held = [Counter[str | None]() for _ in range(parallel.pipeline)]
        for weight in self._weights:
            if weight.layer is None:
                stages = {last if weight.last_stage else 0, *([last] if weight.tied else ())}
            else:  # `host_args` may have added layers
                stages = {stage_of[min(weight.layer, len(stage_of) - 1)]}
            for stage in stages:
                held[stage][weight.split_by] += weight.size
        return [
            Stage(at, tuple(layers[at, kind.example] for kind in self.kinds), (*sizes.items(),))
            for at, sizes in enumerate(held)
        ]


class Estimate:
    """The cost model for one parallel layout.

    Args:
        recipe: the model and the layout.
        host: gives the bytes for each parameter.
        weights: what `Host.weights` returned, or an `Outline` of it, which many layouts can share.
        vocab_size: the embedding's rows.

    Attributes:
        tokens: those of a microbatch that this rank's dense layers work on.
        microbatches: this rank's in a step.
        passes: through each layer in a step: forward, backward and recomputed.
        number_bytes: of an activation.
    """

    def __init__(
        self, recipe: Recipe, host: Host, weights: list[Weight] | Outline, vocab_size: int
    ) -> None:
        self._recipe, self._host, self._vocab = recipe, host, vocab_size
        self._parallel, self._model = recipe.parallel, recipe.model
        self._outline = weights if isinstance(weights, Outline) else Outline(recipe, weights)
        self._dense_ranks = recipe.parallel.tensor if host.splits_sequences else 1
        self.footprint = host.footprint(recipe)
        self.number_bytes = 4 if recipe.train.precision == "fp32" else 2
        self.tokens = recipe.microbatch_tokens / (self._dense_ranks * recipe.parallel.context)
        self.microbatches = recipe.train.micro_batches // recipe.parallel.data_size
        self.passes = self.microbatches * (3 if recipe.train.recompute else 2)
        self._row = self.tokens * self._model.dim * self.number_bytes

    def costs(self) -> Costs:
        """Return the costs of the pipeline stage that needs the most memory."""
        stages = self._outline.distinct_stages(self._parallel)
        return max((self._of_stage(stage) for stage, _ in stages), key=lambda one: one.memory)

    def stages(self) -> list[Costs]:
        """Return the costs of a rank in each pipeline stage."""
        return [self._of_stage(stage) for stage in self._outline.stages(self._parallel)]

    def _of_stage(self, stage: Stage) -> Costs:
        state = sum(
            size * (self.footprint.always + self.footprint.optimizer / sharers)
            for _, size, _, sharers in self.shards(stage)
        )
        tokens = sum(n * self.exchanged(one.moe) for one, n in self._layers(stage) if one.moe)
        sent = self.sent(stage)
        return Costs(
            state,
            self._activations(stage),
            self.passes * tokens,
            sent.dense_gradients + sent.expert_gradients,
            sent.tensor + sent.pipeline + sent.context,
        )

    def _layers(self, stage: Stage) -> list[tuple[Layer, int]]:
        return [pair for pair in zip(self._outline.kinds, stage.layers, strict=True) if pair[1]]

    def _activations(self, stage: Stage) -> float:
        stages, chunks, row = self._parallel.pipeline, self._parallel.virtual_pipeline, self._row
        kept = [
            (self._attention(one.is_sparse) * (1 + one.crosses) + self._ffn(one.moe), count)
            for one, count in self._layers(stage)
        ]
        # Microbatches between their two passes. Interleaved, each has been through some chunks.
        ahead = stages - stage.number - 1
        ahead = ahead if chunks == 1 else 2 * ahead + (chunks - 1) * stages
        waiting = min((ahead + 1) / chunks, self.microbatches)
        if self._recipe.train.recompute:
            activations = waiting * sum(stage.layers) * row + max(kept)[0]
        else:
            activations = waiting * sum(size * count for size, count in kept)
        if self._host.keeps_mask and not self._host.keeps_scores and not self._recipe.attention:
            activations += self._recipe.data.sequence_length**2 * self.number_bytes
        if stage.number == stages - 1:
            output, predictions = 2 * row + self.tokens * self._vocab * 4, self._model.mtp_layers
            activations += output + predictions * (output + 4 * row)
        return activations

    def sent(self, stage: Stage) -> Sent:
        """Return what a rank of this `stage` sends in a step."""
        parallel, layers, ranks = self._parallel, self._layers(stage), self._dense_ranks
        # Each dense block gathers its tokens and scatters its result.
        blocks = sum(count * (1 + (one.moe is None)) for one, count in layers)
        tensor = self.passes * blocks * all_reduce(self._row * ranks, ranks)
        ends = (stage.number == 0) + (stage.number == parallel.pipeline - 1)
        pipeline = self.microbatches * self._row * (2 * parallel.virtual_pipeline - ends)
        # All-gathers of the keys and values, and a reduce-scatter of their gradients.
        gathered = self.tokens * (parallel.context - 1) * self._key_value_numbers()
        sparse = sum(count for one, count in layers if one.is_sparse)
        context = (self.passes * sum(stage.layers) + self.microbatches * sparse) * gathered
        travels: float = self.footprint.reduced
        if self._recipe.train.shard_optimizer:
            travels = (travels + self.number_bytes) / 2
        gradients = [0.0, 0.0]
        for are_experts, size, copies, _ in self.shards(stage):
            gradients[are_experts] += all_reduce(size * travels, copies)
        return Sent(tensor, context * self.number_bytes, pipeline, *gradients)

    def shards(self, stage: Stage) -> Iterator[tuple[bool, float, int, int]]:
        """Yield a rank's parameters in this `stage`, in parts.

        Each part has whether it is of experts, its size, the ranks that hold a copy, and the ranks
        that share out its optimizer's state.
        """
        parallel = self._parallel
        expert_ranks = parallel.expert * parallel.expert_tensor_size
        parts = {"expert": expert_ranks, "tensor": self._dense_ranks, None: 1}
        for split_by, whole in stage.parameters:
            copies = parallel.data_size * parallel.context
            if split_by == "expert":
                copies = copies * parallel.tensor // expert_ranks
            sharers = copies if self._recipe.train.shard_optimizer else 1
            yield split_by == "expert", whole / parts[split_by], copies, sharers

    def _destinations(self, moe: MoEConfig) -> tuple[float, int]:
        """The chance that a token goes to a given rank, and the number of ranks."""
        parallel, experts = self._parallel, moe.num_experts
        copies = parallel.expert_tensor_size if self._host.splits_sequences else 1
        chance = chance_of_a_hit(experts, experts // parallel.expert, moe.top_k)
        return chance, parallel.expert * copies

    def exchanged(self, moe: MoEConfig) -> float:
        """Return the bytes that a rank sends in the all-to-alls of one layer's forward pass."""
        chance, ranks = self._destinations(moe)
        row = moe.expert_dim * self.number_bytes
        sent = chance * (ranks - 1) * (2 * row + 8 * moe.top_k)
        if not self._host.splits_sequences:
            sent += all_reduce(row, self._parallel.tensor)
        return self.tokens * sent

    def _key_value_numbers(self) -> int:
        model = self._model
        if model.kv_lora_rank:
            return model.heads * (model.head_width + model.rope_width + model.value_width)
        return 2 * (model.kv_heads or model.heads) * model.head_width

    def _attention(self, is_sparse: bool) -> float:
        model, head = self._model, self._model.head_width
        numbers = 2 * model.dim + 2 * model.heads * head
        if model.kv_lora_rank:  # the kernel takes one width, and its output is cut back in a copy
            padded = max(head + model.rope_width, model.value_width)
            numbers = 2 * model.dim + model.heads * (4 * padded + model.value_width)
            numbers += (model.kv_lora_rank + (model.q_lora_rank or 0)) * (1 + model.qk_norm)
        elif is_sparse or not self._host.keeps_scores:
            numbers += 2 * (model.kv_heads or model.heads) * head
        else:
            numbers += 2 * model.heads * head
            numbers += model.heads * self._recipe.data.sequence_length
        if not is_sparse:  # it keeps the other context ranks' keys and values too
            numbers += (self._parallel.context - 1) * self._key_value_numbers()
        return self.tokens * numbers * self.number_bytes

    def _ffn(self, moe: MoEConfig | None) -> float:
        model = self._model
        numbers = 2.0 * model.dim
        if moe is None:
            numbers += model.ffn_dim * (4 if model.activation == "swiglu" else 2)
            return self.tokens * numbers * self.number_bytes
        chance, ranks = self._destinations(moe)
        split = 1 if self._host.splits_sequences else self._parallel.tensor
        numbers += (moe.top_k * moe.hidden_dim / split + moe.shared.hidden_dim) * (1 + moe.gated)
        numbers += chance * ranks * moe.expert_dim * (ranks > 1) + 2 * moe.latent.dim
        return self.tokens * (numbers * self.number_bytes + 8 * moe.num_experts + 32 * moe.top_k)
