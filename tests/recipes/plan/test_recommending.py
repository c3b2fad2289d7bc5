"""`moe-layers plan --memory`, on fairseq. Megatron's own tests have its pipelines."""

import json

import pytest
import torch

from moe_layers import MoEConfig, Routing
from moe_recipes.cli import main
from moe_recipes.plan import traffic
from moe_recipes.recipe.loading import load
from moe_recipes.recipe.schema import Parallel
from support.commands import command, refusal

MODEL = ("fairseq_lm_15b", "model.layers=2", "moe.num_experts=64")
PLAN = ("plan", *MODEL, "--devices=16")


def layouts(*words):
    return json.loads(command(*PLAN, *words, "--json"))["layouts"]


def test_the_five_fit_are_in_order_and_can_be_pasted():
    rows, before = layouts("--memory=80GB", "--per-node=4"), load(MODEL[0]).train
    steps = [row["estimated_seconds"].pop("step") for row in rows]
    assert len(rows) == 5 and steps == sorted(steps)
    for row, step in zip(rows, steps, strict=True):
        assert sum(row["estimated_seconds"].values()) == pytest.approx(step)
        parallel, train = (recipe := load(MODEL[0], row["overrides"])).parallel, recipe.train
        assert (parallel.ranks, parallel.nodes, recipe.model.layers) == (16, 4, 2)
        assert (parallel.expert, parallel.tensor) == (row["expert"], row["tensor"])
        assert (train.micro_batch, train.micro_batches) == (
            before.micro_batch,
            before.micro_batches,
        )
    table = json.loads(command("plan", MODEL[0], *rows[0]["overrides"], "--json"))["layouts"]
    (own,) = (row for row in table if row["in_recipe"])
    assert own["estimated_bytes"]["memory"] == rows[0]["estimated_bytes"]["memory"]


def test_a_slow_network_keeps_the_experts_in_a_node_and_little_memory_does_not():
    slow = ("--per-node=4", "--between-nodes=0.5", "train.micro_batches=4096", "parallel.tensor=1")
    roomy = layouts("--memory=80", *slow)[0]
    assert roomy["expert"] <= 4
    size = roomy["estimated_bytes"]["memory"] // 2**20
    fixed = f"train.recompute={roomy['recompute']}"
    tight = layouts(f"--memory={size}MiB", "--headroom=0.01", *slow, fixed)
    assert all(row["expert"] > 4 and row["tensor"] == 1 for row in tight)
    assert all(row["estimated_bytes"]["memory"] <= 0.99 * size * 2**20 for row in tight)


def test_figures_are_called_estimates_and_the_table_points_to_the_flags():
    assert "All figures are estimates" in command(*PLAN, "--memory=80 GiB", "parallel.data=1")
    assert "--memory 80GB --per-node 8" in command(*PLAN)


def test_what_cannot_be_planned_is_refused_with_a_remedy(capsys):
    said = refusal(*PLAN, "--memory=8", "parallel.expert=1", "parallel.tensor=1")
    assert "no parallel layout fits" in said and "leave out parallel.expert" in said
    assert "--devices 12 or 18" in refusal(*PLAN, "--memory=80", "--per-node=6")
    assert "add --memory" in refusal(*PLAN, "--per-node=8")
    with pytest.raises(SystemExit):
        main([*PLAN, "--memory=80000000000"])
    assert "such as 80, 80GB" in capsys.readouterr().err


@pytest.mark.parametrize("groups", [{}, {"groups": 8, "top_groups": 3}])
@pytest.mark.parametrize("hops", [None, 4])
def test_the_traffic_is_that_of_tokens_with_random_choices(groups, hops):
    moe = MoEConfig(model_dim=8, hidden_dim=8, num_experts=64, top_k=6, routing=Routing(**groups))
    tokens = 20_000
    scores = torch.rand(tokens, 8, 8)
    if groups:
        scores += torch.rand(tokens, 8).argsort(1)[..., None] < 3
    ranks = scores.flatten(1).topk(6).indices // 4  # 16 ranks, in nodes of 4
    hit = torch.zeros(tokens, 16).scatter(1, ranks, 1).view(tokens, 4, 4)
    # From rank 0. With two hops, each node's first rank gets the token and passes it on.
    within = hit[:, :, 1:] if hops else hit[:, 0, 1:]
    between = hit[:, 1:].amax(2) if hops else hit[:, 1:]
    row = 2 * 8 * 2 + 8 * 6
    assert traffic.exchanged(moe, hops, Parallel(16, 16), True, 4, 2) == pytest.approx(
        (row * int(within.sum()) / tokens, row * int(between.sum()) / tokens), rel=0.02
    )
