"""What `plan` and the log work out from sizes, beside Megatron's own answers."""

import pytest

from moe_recipes.hosts.flops import flops_per_token
from moe_recipes.recipe.loading import load

CASES = "support.plan_cases"


@pytest.mark.parametrize(
    "words",
    [
        "megatron_mixtral_8x7b",
        "megatron_qwen3_30b_a3b moe.latent.dim=512",
        "megatron_deepseek_16b",
        "megatron_deepseek_v3",
    ],
)
def test_model_flops_are_megatrons_and_the_routers(newest, words):
    name, *overrides = words.split()
    recipe = load(name, overrides)
    model = recipe.model
    (theirs,) = newest.ranks(1).of(CASES).megatrons_flops(name, overrides, model.vocab_size)
    routers = 6 * model.dim * recipe.moe.num_experts * (len(recipe.moe_layers) + model.mtp_layers)
    # It counts a few norms too.
    assert flops_per_token(recipe, model.vocab_size) - routers == pytest.approx(theirs, rel=1e-5)
