"""A model's FLOPs for one training token, from a recipe's sizes alone.

Only matmuls count. A multiply-add is two FLOPs, and backward costs twice the forward pass.
"""

import functools
from typing import NamedTuple

from moe_layers import MoEConfig
from moe_layers.attention.patterns import Layout, TopK, Window
from moe_recipes.hosts.matrices import attention_weights
from moe_recipes.recipe.schema import Model, Recipe

_TRAINING = 6  # FLOPs in both passes for a multiply-add of the forward pass
_MOST_ROWS = 256  # of a grid that are counted; beyond that, an even sample


class LayerFlops(NamedTuple):
    """One layer's FLOPs for a token, forward and backward."""

    dense: float  # attention, a dense feed-forward block, the router and shared experts
    experts: float  # the routed ones


def flops_per_token(recipe: Recipe, vocab_size: int) -> float:
    """Return the model FLOPs of one training token: forward and backward, without recomputation.

    Only a token's own experts count, and only the keys that it reads: half of the sequence under a
    causal mask. No token is taken to be dropped, and no document to be masked.

    Args:
        recipe: the model. In translation the result is for a target token, with a source as long.
        vocab_size: the rows of the output layer.
    """
    outputs = (1 + recipe.model.mtp_layers) * output_flops(recipe, vocab_size)
    return outputs + sum(layer.dense + layer.experts for layer in layer_flops(recipe))


def output_flops(recipe: Recipe, vocab_size: int) -> float:
    """Return a token's FLOPs in one use of the output layer, which has `vocab_size` rows."""
    return float(_TRAINING * recipe.model.dim * vocab_size)


def layer_flops(recipe: Recipe) -> list[LayerFlops]:
    """Return each layer's: the encoder's, the decoder's, then those of multi-token prediction."""
    model, configs, length = recipe.model, iter(recipe.moe_layers), recipe.data.sequence_length
    sparse, layers = recipe.attention, []

    def add(multiply_adds: float, moe: MoEConfig | None) -> None:
        dense, experts = _feed_forward(model, moe)
        layers.append(LayerFlops(_TRAINING * (multiply_adds + dense), _TRAINING * experts))

    for depth, causal in ((model.encoder_layers, False), (model.layers, True)):
        routed = set(model.moe_positions(depth) if recipe.moe else ())
        crossing = _attention(model, length) if causal and recipe.translates else 0
        for at in range(depth):
            if sparse and (sparse.layers is None or at in sparse.layers):
                own = _sparse_attention(recipe, causal)
            else:
                own = _attention(model, length / (1 + causal))
            add(own + crossing, next(configs) if at in routed else None)
    for _ in range(model.mtp_layers):  # each joins the hidden state with the next embedding
        add(_attention(model, length / 2) + 2 * model.dim**2, recipe.mtp_moe)
    return layers


def _feed_forward(model: Model, moe: MoEConfig | None) -> tuple[int, int]:
    """Multiply-adds outside the routed experts, and inside them."""
    if moe is None:
        return (2 + (model.activation == "swiglu")) * model.dim * model.ffn_dim, 0
    router = model.dim * moe.num_experts
    if moe.routing.score == "cosine":
        router = moe.routing.cosine_dim * (model.dim + moe.num_experts)
    gate = ("none", "sigmoid", "residual").index(moe.shared.gate)  # its logits
    around = model.dim * ((2 + moe.gated) * moe.shared.hidden_dim + gate + 2 * moe.latent.dim)
    return router + around, moe.top_k * (2 + moe.gated) * moe.expert_dim * moe.hidden_dim


def _attention(model: Model, keys: float) -> float:
    """Multiply-adds of a query that reads so many keys."""
    per_key = model.heads * (model.head_width + model.rope_width + model.value_width)
    return attention_weights(model) + keys * per_key


def _sparse_attention(recipe: Recipe, causal: bool) -> float:
    model, sparse, length = recipe.model, recipe.attention, recipe.data.sequence_length
    assert sparse is not None
    layout = sparse.layout(0, causal)  # other layers differ only in their random blocks
    keys = keys_read(layout, model.heads, length, sparse.max_seq_length or length, causal)
    # As in the half of the square, a causal query's own key counts half.
    total = _attention(model, keys - causal / 2)
    if not isinstance(layout, TopK):
        return total
    # The choice has no backward pass, and no gradient goes to the indexer's input.
    candidates, width = length / (1 + causal), model.head_width + model.rope_width
    if layout.scorer == "mean_key":
        return total + model.heads * width * candidates / layout.block / 3
    heads = model.kv_heads or model.heads
    scores = heads * width * candidates / (sparse.indexer_pool or 1)
    return float(total + (scores + 2 * (heads + 1) * width * model.dim) / 3)


@functools.cache
def keys_read(layout: Layout, heads: int, length: int, longest: int, causal: bool) -> float:
    """Return the mean number of keys that a query reads.

    Args:
        layout: the attention layout.
        heads: the attention's.
        length: of the sequence.
        longest: the length for which the layout is drawn.
        causal: whether a query sees no later key.
    """
    import numpy as np

    query, block = np.arange(length), layout.block
    if isinstance(layout, Window):
        start = np.maximum(query + 1 - layout.size, 0)
        end = query + 1 if causal else np.minimum(query + layout.size, length)
        first = min(layout.first_tokens, length)
        beyond = 0 if causal else np.maximum(first - end, 0)
        return float(np.mean(end - start + np.minimum(first, start) + beyond))
    if isinstance(layout, TopK):
        if not causal:
            return float(min(layout.num_blocks * block, length))
        earlier = np.minimum(query // block, layout.num_blocks - 1)
        return float(np.mean(earlier * block + query % block + 1))

    drawn = layout.areas(heads, -(-longest // block))
    assert drawn is not None  # only a subclass that draws its own grid has none
    areas, rows = drawn.numpy().astype(np.int64), -(-length // block)
    head = np.indices(areas.shape[:2])[0]
    pairs = queries = 0.0
    for row in np.linspace(0, rows - 1, min(rows, _MOST_ROWS)).round().astype(int):
        here = (areas[..., 0] <= row) & (row < areas[..., 1])
        columns = areas[here][:, 2:4] + areas[here][:, 4:] * row
        own = min(block, length - row * block)
        # The last key of this row's mean query. All heads lie on one line, to be merged at once.
        reach = row * block + (own + 1) / 2 if causal else length
        spans = np.clip(columns * block, 0, reach) + head[here][:, None] * length
        starts, ends = spans[np.argsort(spans[:, 0])].T
        covered = np.maximum.accumulate(np.concatenate([[0], ends]))[:-1]
        pairs += own * np.maximum(ends - np.maximum(starts, covered), 0).sum()
        queries += own * len(areas)
    return float(pairs / queries)
