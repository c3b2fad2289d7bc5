"""A transformer's weight matrices, counted from a recipe's sizes without building anything."""

from moe_recipes.hosts.interface import Weight
from moe_recipes.recipe.schema import Recipe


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
    weights = [Weight(vocab_size * dim, None, "tensor", tied=tied)]
    if not tied:
        weights += [Weight(vocab_size * dim, None, "tensor", True)] * (1 + recipe.translates)
    if learns_positions and not model.rope_base:
        weights.append(Weight(recipe.data.sequence_length * dim, None, None))
    heads = model.heads + (model.kv_heads or model.heads)
    attention = 2 * heads * (model.head_dim or dim // model.heads) * dim
    for depth, attentions in ((model.encoder_layers, 1), (model.layers, 1 + recipe.translates)):
        routed = set(model.moe_positions(depth) if recipe.moe else ())
        for at in range(depth):
            weights.append(Weight(attentions * attention, at, "tensor"))
            if at in routed:
                moe = next(configs)
                unit = (2 + moe.gated) * dim
                expert = (2 + moe.gated) * moe.expert_dim * moe.hidden_dim
                weights.append(Weight(moe.num_experts * expert, at, "expert"))
                whole = (moe.num_experts + 2 * moe.latent.dim) * dim + moe.shared.hidden_dim * unit
                weights.append(Weight(whole, at, None))
            else:
                unit = (2 + (model.activation == "swiglu")) * dim
                weights.append(Weight(model.ffn_dim * unit, at, "tensor"))
    return weights
