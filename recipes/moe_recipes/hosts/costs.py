"""What a parallel layout costs one rank, from sizes alone. Routing is taken to be even."""

import functools
import math
from collections import Counter
from typing import NamedTuple

from moe_layers import MoEConfig
from moe_recipes.hosts.interface import Host, Weight
from moe_recipes.recipe.schema import Recipe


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
def _chance_of_a_hit(experts: int, held: int, choices: int) -> float:
    return 1 - math.comb(experts - held, choices) / math.comb(experts, choices)


def _all_reduce(size: float, ranks: int) -> float:
    """The bytes that each rank sends in a ring all-reduce."""
    return 2 * size * (ranks - 1) / ranks


class Estimate:
    """The cost model for one parallel layout.

    Args:
        recipe: the model and the layout.
        host: gives the bytes for each parameter.
        weights: what `Host.weights` returned.
        vocab_size: the embedding's rows.
    """

    def __init__(self, recipe: Recipe, host: Host, weights: list[Weight], vocab_size: int) -> None:
        self._recipe, self._host, self._vocab = recipe, host, vocab_size
        self._parallel, self._model = recipe.parallel, recipe.model
        self._bytes = 4 if recipe.train.precision == "fp32" else 2
        self._dense_ranks = recipe.parallel.tensor if host.splits_sequences else 1
        sharing = self._dense_ranks * recipe.parallel.context
        self._tokens = recipe.microbatch_tokens / sharing
        self._microbatches = recipe.train.micro_batches // recipe.parallel.data_size
        configs, model = iter(recipe.moe_layers), recipe.model
        # Each layer's index in its stack, whether it attends to an encoder too, and its experts.
        self._layers = [
            (at, crosses, next(configs) if at in routed else None)
            for depth, crosses in ((model.encoder_layers, False), (model.layers, recipe.translates))
            for routed in [set(model.moe_positions(depth) if recipe.moe else ())]
            for at in range(depth)
        ]
        parallel = recipe.parallel
        self._stage_of = [
            chunk % parallel.pipeline
            for chunk, depth in enumerate(parallel.depths(len(self._layers)))
            for _ in range(depth)
        ] + [parallel.pipeline - 1] * model.mtp_layers
        self._layers += [(model.layers, False, recipe.mtp_moe)] * model.mtp_layers
        self._held = self._parameters_by_stage(weights)

    def _parameters_by_stage(self, weights: list[Weight]) -> list[Counter[str | None]]:
        """By what splits them."""
        held = [Counter[str | None]() for _ in range(self._parallel.pipeline)]
        last = len(held) - 1
        for weight in weights:
            if weight.layer is None:
                stages = {last if weight.last_stage else 0, *([last] if weight.tied else ())}
            else:  # `host_args` may have added layers
                stages = {self._stage_of[min(weight.layer, len(self._stage_of) - 1)]}
            for stage in stages:
                held[stage][weight.split_by] += weight.size
        return held

    def costs(self) -> Costs:
        """Return the costs of the pipeline stage that needs the most memory."""
        return max(self.stages(), key=lambda one: one.memory)

    def stages(self) -> list[Costs]:
        """Return the costs of a rank in each pipeline stage."""
        return [self._of_stage(stage) for stage in range(self._parallel.pipeline)]

    def _of_stage(self, stage: int) -> Costs:
        stages, recomputes = self._parallel.pipeline, self._recipe.train.recompute
        layers = [one for one, at in zip(self._layers, self._stage_of, strict=True) if at == stage]
        depth, chunks = len(layers), self._parallel.virtual_pipeline
        row = self._tokens * self._model.dim * self._bytes
        kept = [self._attention(at) * (1 + crosses) + self._ffn(moe) for at, crosses, moe in layers]
        # Microbatches between their two passes. Interleaved, each has been through some chunks.
        ahead = stages - stage - 1
        ahead = ahead if chunks == 1 else 2 * ahead + (chunks - 1) * stages
        waiting = min((ahead + 1) / chunks, self._microbatches)
        activations = waiting * depth * row + max(kept) if recomputes else waiting * sum(kept)
        if self._host.keeps_mask and not self._host.keeps_scores and not self._recipe.attention:
            activations += self._recipe.data.sequence_length**2 * self._bytes
        if stage == stages - 1:
            output, predictions = 2 * row + self._tokens * self._vocab * 4, self._model.mtp_layers
            activations += output + predictions * (output + 4 * row)
        passes = self._microbatches * (3 if recomputes else 2)
        tokens = passes * sum(self.exchanged(moe) for _, _, moe in layers if moe)
        # Each dense block gathers its tokens and scatters its result.
        blocks = sum(1 + (moe is None) for _, _, moe in layers)
        other = passes * blocks * _all_reduce(row * self._dense_ranks, self._dense_ranks)
        other += self._microbatches * row * (2 * chunks - (stage == 0) - (stage == stages - 1))
        # All-gathers of the keys and values, and a reduce-scatter of their gradients.
        gathered = self._tokens * (self._parallel.context - 1) * self._key_value_numbers()
        sparse = sum(self._is_sparse(at) for at, _, _ in layers)
        other += (passes * depth + self._microbatches * sparse) * gathered * self._bytes
        state, gradients = self._state(stage)
        return Costs(state, activations, tokens, gradients, other)

    def _state(self, stage: int) -> tuple[float, float]:
        parallel, footprint = self._parallel, self._host.footprint(self._recipe)
        sharded = self._recipe.train.shard_optimizer
        expert_ranks = parallel.expert * parallel.expert_tensor_size
        state = sent = 0.0
        parts = {"expert": expert_ranks, "tensor": self._dense_ranks, None: 1}
        for split_by, whole in self._held[stage].items():
            size, copies = whole / parts[split_by], parallel.data_size * parallel.context
            if split_by == "expert":
                copies = copies * parallel.tensor // expert_ranks
            state += size * (footprint.always + footprint.optimizer / (copies if sharded else 1))
            travels = (footprint.reduced + self._bytes) / 2 if sharded else footprint.reduced
            sent += _all_reduce(size * travels, copies)
        return state, sent

    def _destinations(self, moe: MoEConfig) -> tuple[float, int]:
        """The chance that a token goes to a given rank, and the number of ranks."""
        parallel, experts = self._parallel, moe.num_experts
        copies = parallel.expert_tensor_size if self._host.splits_sequences else 1
        chance = _chance_of_a_hit(experts, experts // parallel.expert, moe.top_k)
        return chance, parallel.expert * copies

    def exchanged(self, moe: MoEConfig) -> float:
        """Return the bytes that a rank sends in the all-to-alls of one layer's forward pass."""
        chance, ranks = self._destinations(moe)
        row = moe.expert_dim * self._bytes
        sent = chance * (ranks - 1) * (2 * row + 8 * moe.top_k)
        if not self._host.splits_sequences:
            sent += _all_reduce(row, self._parallel.tensor)
        return self._tokens * sent

    def _is_sparse(self, index: int) -> bool:
        sparse = self._recipe.attention
        return sparse is not None and (sparse.layers is None or index in sparse.layers)

    def _key_value_numbers(self) -> int:
        model = self._model
        if model.kv_lora_rank:
            return model.heads * (model.head_width + model.rope_width + model.value_width)
        return 2 * (model.kv_heads or model.heads) * model.head_width

    def _attention(self, index: int) -> float:
        model, head, is_sparse = self._model, self._model.head_width, self._is_sparse(index)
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
        return self._tokens * numbers * self._bytes

    def _ffn(self, moe: MoEConfig | None) -> float:
        model = self._model
        numbers = 2.0 * model.dim
        if moe is None:
            numbers += model.ffn_dim * (4 if model.activation == "swiglu" else 2)
            return self._tokens * numbers * self._bytes
        chance, ranks = self._destinations(moe)
        split = 1 if self._host.splits_sequences else self._parallel.tensor
        numbers += (moe.top_k * moe.hidden_dim / split + moe.shared.hidden_dim) * (1 + moe.gated)
        numbers += chance * ranks * moe.expert_dim * (ranks > 1) + 2 * moe.latent.dim
        return self._tokens * (numbers * self._bytes + 8 * moe.num_experts + 32 * moe.top_k)
