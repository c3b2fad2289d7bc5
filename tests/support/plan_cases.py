"""Megatron's own answers to what `plan` works out, inside a Megatron worker."""

from types import SimpleNamespace

from support import megatron_cases

# isort: split
from moe_recipes.hosts import find_host
from moe_recipes.recipe.loading import load


def megatrons_flops(name, overrides, vocab_size):
    """Its count for a token, for the command that this recipe gives."""
    from megatron.training.training import num_floating_point_operations

    recipe = load(name, [*overrides, "parallel=null"])
    flags = find_host("megatron").command(recipe, "cpu", vocab_size)[3:]
    config = megatron_cases.arguments.transformer_config(megatron_cases.arguments.parse(flags))
    config.moe_latent_size = recipe.moe.latent.dim or None
    config.moe_shared_expert_intermediate_size = recipe.moe.shared.hidden_dim or None
    config.gated_linear_unit = recipe.moe.gated
    model = SimpleNamespace(
        transformer=config, vocab_size=vocab_size, should_pad_vocab=False,
        make_vocab_size_divisible_by=1,
    )  # fmt: skip
    length = recipe.data.sequence_length
    return num_floating_point_operations(model, 1, sequence_length=length) / length
