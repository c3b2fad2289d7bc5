"""`moe-layers verify`."""

import re

import pytest

from moe_recipes.check.layout_effects import without_layout_effects
from moe_recipes.check.shrinking import shrunken
from moe_recipes.hosts import find_host
from moe_recipes.recipe.loading import load
from support.faults import with_fault
from support.processes import run

SMALL = ["model.dim=16", "moe.hidden_dim=8", "train.device=cpu"]


def mismatches(output):
    return set(re.findall(r"^  (\S.*?) +\S+  MISMATCH", output, re.MULTILINE))


@pytest.mark.parametrize(
    ("recipe", "split"),
    [
        ("fairseq_lm_indexer_tiny", "expert"),
        pytest.param("megatron_gpt_indexer_tiny", "context", marks=pytest.mark.megatron),
    ],
)
@pytest.mark.slow
def test_verify_passes_on_a_shrunken_cluster_recipe(tmp_path, recipe, split):
    large = [
        "model.layers=48",
        "model.dim=8192",
        "model.heads=64",
        "moe.num_experts=128",
        "model.dropout=0.1",
    ]
    layout = [f"parallel.{split}=2", "parallel.tensor=2", "train.device=cpu"]
    output = run(
        "moe-layers", "verify", recipe, *large, "--shrink", "--steps=2", *layout, cwd=tmp_path
    ).stdout
    for shown in ("switched off: model.dropout", f" {split} 2", ", tensor 2", "OK"):
        assert shown in output
    assert all(f"gradients: {kind}" in output for kind in ("experts", "indexers"))
    assert not list(tmp_path.iterdir())


@pytest.mark.megatron
@pytest.mark.slow
def test_the_tiny_deepseek_v3_passes_on_two_stages_with_split_experts(tmp_path):
    layout = ["parallel.pipeline=2", "parallel.expert=2", "train.device=cpu"]
    command = ["moe-layers", "verify", "megatron_deepseek_v3_tiny", "--steps=2", *layout]
    assert "OK" in run(*command, cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("recipe", "layout", "fault", "caught"),
    [
        (
            "fairseq_lm_tiny", "parallel.expert=2",
            "from moe_layers import Groups; Groups.expert_gradient_scale = 1.0",
            {"gradient norm", "gradients: experts"},
        ),
        pytest.param(
            "megatron_gpt_tiny", "parallel.tensor=2",
            "from moe_layers.routing import losses; losses.summed = lambda tensor, _: tensor",
            {"gradients: router"}, marks=pytest.mark.megatron,
        ),
    ],
    ids=["a wrong scale", "a missing reduction"],
)  # fmt: skip
@pytest.mark.slow
def test_verify_catches_a_planted_fault(tmp_path, recipe, layout, fault, caught):
    command = ["moe-layers", "verify", recipe, *SMALL, layout, "--steps", "1"]
    result = run(*command, env=with_fault(tmp_path, fault), check=False)
    assert result.returncode == 1
    assert caught <= mismatches(result.stdout), result.stdout
    assert "loss" not in mismatches(result.stdout)


# Experts 0 and 1 nearly tie at every token. Ranks put expert 1 ahead, and one process expert 0.
TIES = """
import torch
from moe_layers.routing import router
plain = router.linear
def tied(*arguments):
    logits = plain(*arguments)
    shift = torch.zeros_like(logits)
    shift[:, 1] = (logits[:, 0] - logits[:, 1]).detach() + (1e-6 if 'RANK' in os.environ else -1e-6)
    return logits + shift
router.linear = tied
"""
# One rank sends one token to its worst experts, though its scores are right.
WRONG_CHOICE = """
right = router.Router.forward
def wrong(self, x, padding=None, *_):
    route = right(self, x, padding)
    experts = route.experts.clone()
    experts[3] = route.probs[3].argsort()[:2]
    return right(self, x, padding, experts)
if os.environ.get('RANK') == '1': router.Router.forward = wrong
"""


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("fairseq_translation_tiny", "parallel.expert=2 moe.capacity.factor=1"),
        pytest.param(
            "megatron_gpt_tiny",
            "parallel.tensor=2 parallel.pipeline=2 moe.preset=deepseek_v3 train.recompute=true",
            marks=pytest.mark.megatron,
        ),
    ],
)
@pytest.mark.slow
def test_ties_that_tip_cause_no_alarm_and_no_second_run(tmp_path, recipe, settings):
    command = ["moe-layers", "verify", recipe, *SMALL, *settings.split(), "--steps=2"]
    output = run(*command, env=with_fault(tmp_path, TIES, everywhere=True)).stdout
    assert int(re.search(r"replayed the layout's choice: (\d+)", output)[1]) > 100
    assert output.count("torchrun ") == 1
    assert "OK: " in output


@pytest.mark.slow
def test_one_wrong_choice_among_many_ties_is_caught(tmp_path):
    command = ["moe-layers", "verify", "fairseq_lm_tiny", *SMALL, "parallel.expert=2", "--steps=1"]
    fault = with_fault(tmp_path, TIES + WRONG_CHOICE, everywhere=True)
    result = run(*command, env=fault, check=False)
    assert result.returncode == 1
    assert "replayed the layout's choice" in result.stdout
    assert {"tokens per expert", "gradients: experts"} <= mismatches(result.stdout), result.stdout


def test_an_order_of_dropping_that_rounding_can_change_is_switched_off():
    settings = ["moe.capacity.factor=1", "moe.capacity.overflow=score"]
    recipe, reasons = without_layout_effects(
        load("fairseq_lm_tiny", settings), find_host("fairseq")
    )
    assert (recipe.moe.capacity.overflow, [*reasons]) == ("position", ["moe.capacity.overflow"])


@pytest.mark.megatron
def test_what_depends_on_the_layout_is_switched_off_and_named():
    settings = [
        "moe.dropout=0.1",
        "moe.capacity.factor=1",
        "parallel.tensor=2",
        "train.precision=bf16",
    ]
    settings.append("host_args=--attention-dropout 0.1 --qk-layernorm")
    recipe, reasons = without_layout_effects(
        load("megatron_gpt_tiny", settings), find_host("megatron")
    )
    assert reasons.keys() == {
        "moe.dropout",
        "moe.capacity",
        "train.precision",
        "--attention-dropout",
    }
    assert recipe == load("megatron_gpt_tiny", ["parallel.tensor=2", "host_args=--qk-layernorm"])


def test_shrinking_keeps_the_layout():
    sizes = "parallel.expert=8 parallel.tensor=4 parallel.pipeline=3 train.micro_batches=64"
    large = load(
        "megatron_gpt_tiny", f"{sizes} model.layers=48 moe.num_experts=256 moe.top_k=6".split()
    )
    small, _ = shrunken(large)
    find_host("megatron").check(small)
    assert small.parallel == large.parallel
    assert (small.model.layers, small.moe.num_experts, small.moe.top_k) == (6, 16, 6)
