"""What `plan` and the log work out from sizes, beside Megatron's own answers."""

import json

import pytest

from moe_recipes.hosts.flops import flops_per_token
from moe_recipes.plan import traffic
from moe_recipes.recipe.loading import load
from moe_recipes.recipe.schema import Parallel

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


def recommended(one_rank, *words):
    ((status, said),) = one_rank.command("plan", *words, "--json")
    assert status == 0, said
    return json.loads(said[said.index("{") :])["layouts"]


def test_the_first_layout_for_mixtral_is_the_one_that_nvidia_publishes(one_rank):
    words = ("megatron_mixtral_8x7b", "train.micro_batches=256", "--devices=64", "--memory=80GB")
    words += ("--per-node=8",)
    assert recommended(one_rank, *words)[0]["overrides"][1:] == [
        "parallel.data=16", "parallel.expert=8", "parallel.pipeline=4", "parallel.nodes=8",
        "parallel.virtual_pipeline=8", "train.recompute=false", "train.shard_optimizer=true",
    ]  # fmt: skip


def test_a_sequence_too_long_for_one_device_is_split_over_context_ranks(one_rank):
    words = ("megatron_gpt_tiny", "data.sequence_length=65536", "train.micro_batches=1")
    rows = recommended(one_rank, *words, "parallel.tensor=1", "--devices=4", "--memory=80")
    assert rows[0]["context"] == 4


def test_the_search_finds_what_trying_every_layout_does(newest):
    words = ["model.layers=8", "train.micro_batches=16", "model.dim=256", "moe.hidden_dim=256"]
    ((found, tried, fitting),) = newest.ranks(1).of(CASES).search_and_trial(words, 8, 4, 90 * 2**20)
    assert 5 < len(fitting) < len(tried)
    assert found == pytest.approx(fitting[:5])


@pytest.mark.parametrize("sizes", [(2, 2, 2, 2, 1, 2), (1, 1, 4, 4, 2, 8), (4, 1, 1, 2, 2, 1)])
def test_ranks_lie_in_their_groups_as_in_megatron(newest, sizes):
    tensor, context, pipeline, expert, expert_tensor, data = sizes
    parallel = Parallel(data, expert, tensor, expert_tensor, pipeline, context=context)
    (theirs,) = newest.ranks(1).of(CASES).megatrons_groups(*sizes)
    ours = traffic.groups_of(parallel, splits_sequences=True)
    assert [[*range(0, stride * size, stride)] for stride, size in ours] == theirs
