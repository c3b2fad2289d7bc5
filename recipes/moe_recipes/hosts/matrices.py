"""A transformer's weight matrices, counted from a recipe's sizes without building anything."""

from moe_layers import MoEConfig
from moe_recipes.hosts.interface import Weight
from moe_recipes.recipe.schema import Model, Recipe


def attention_weights(model: Model) -> int:
    """Return the elements of one attention's projections."""
    dim, heads, head = model.dim, model.heads, model.head_width
    if not (rank := model.kv_lora_rank):
        return 2 * (heads + (model.kv_heads or heads)) * head * dim
    queries = heads * (head + model.rope_width)
    queries = (dim + queries) * model.q_lora_rank if model.q_lora_rank else dim * queries
    keys_and_values = dim * (rank + model.rope_width) + rank * heads * (head + model.value_width)
    return queries + keys_and_values + heads * model.value_width * dim


def _feed_forward(model: Model, moe: MoEConfig | None, at: int) -> list[Weight]:
    if moe is None:
        unit = (2 + (model.activation == "swiglu")) * model.dim
        return [Weight(model.ffn_dim * unit, at, "tensor")]
    unit = (2 + moe.gated) * model.dim
    expert = (2 + moe.gated) * moe.expert_dim * moe.hidden_dim
    whole = (moe.num_experts + 2 * moe.latent.dim) * model.dim + moe.shared.hidden_dim * unit
    return [Weight(moe.num_experts * expert, at, "expert"), Weight(whole, at, None)]


def matrices_of(
    recipe: Recipe, vocab_size: int, tied: bool, learns_positions: bool
) -> list[Weight]:
    """Return what `Host.weights` would, but for norms, biases and padding.

    Args:
        recipe: the model.
        vocab_size: the rows of the embedding.
        tied: the host's default for `model.tie_embeddings`.
        learns_positions: whether positions that are not rotary have weights.
    """
    model, configs = recipe.model, iter(recipe.moe_layers)
    dim, tied = model.dim, tied if model.tie_embeddings is None else model.tie_embeddings
    weights = [Weight(vocab_size * dim, None, "tensor", tied=tied or model.mtp_layers > 0)]
    if not tied:
        weights += [Weight(vocab_size * dim, None, "tensor", True)] * (1 + recipe.translates)
    if learns_positions and not model.rope_base:
        weights.append(Weight(recipe.data.sequence_length * dim, None, None))
    for depth, attentions in ((model.encoder_layers, 1), (model.layers, 1 + recipe.translates)):
        routed = set(model.moe_positions(depth) if recipe.moe else ())
        for at in range(depth):
            weights.append(Weight(attentions * attention_weights(model), at, "tensor"))
            weights += _feed_forward(model, next(configs) if at in routed else None, at)
    for at in range(model.layers, model.layers + model.mtp_layers):
        weights.append(Weight(attention_weights(model) + 2 * dim * dim, at, "tensor"))
        weights += _feed_forward(model, recipe.mtp_moe, at)
    return weights
