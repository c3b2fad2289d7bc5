"""Recipes on several ranks, and `moe-layers verify`."""

import re

import pytest

from moe_layers.monitoring.metrics import read_metrics
from moe_recipes.check.layout_effects import without_layout_effects
from moe_recipes.check.shrinking import shrunken
from moe_recipes.cli import main
from moe_recipes.hosts import find_host
from moe_recipes.recipe.loading import load
from support.processes import ROOT, run

MEGATRON = pytest.param("megatron_gpt_tiny", marks=pytest.mark.megatron)
in_both_hosts = pytest.mark.parametrize("recipe", ["fairseq_lm_tiny", MEGATRON])
SMALL = ["model.dim=16", "moe.hidden_dim=8", "train.device=cpu"]


def with_fault(folder, code):
    """The environment in which each rank of a job runs `code` when it starts."""
    lines = [
        (ROOT / "tests/support/site/sitecustomize.py").read_text(),
        "import os",
        "if 'RANK' in os.environ:",
        *(f"    {line}" for line in code.splitlines()),
    ]
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    return {"PYTHONPATH": folder, "TMPDIR": folder}


def mismatches(output):
    return set(re.findall(r"^  (\S.*?) +\S+  MISMATCH", output, re.MULTILINE))


@in_both_hosts
def test_a_run_moves_from_four_ranks_to_one_process(tmp_path, recipe):
    steered = ["train.steps=12", "moe.preset=deepseek_v3", "moe.routing.balancing_rate=0.02"]

    def train(out, *more):
        assert main(["train", recipe, *SMALL, *steered, f"out={tmp_path / out}", *more]) == 0
        return [line["loss"] for line in read_metrics(tmp_path / out / "metrics.jsonl")[0]]

    assert len(train("moved", "parallel.expert=2", "parallel.tensor=2", "train.stop_after=6")) == 6
    assert train("moved") == pytest.approx(train("alone"), rel=2e-5)


@pytest.mark.parametrize(
    ("recipe", "death", "last_line"),
    [
        ("fairseq_lm_tiny", "{}['the cause']", "KeyError: 'the cause'"),
        pytest.param(
            "megatron_gpt_tiny",
            "os.kill(os.getpid(), 9)",
            "rank 1 was killed by signal 9",
            marks=pytest.mark.megatron,
        ),
    ],
)
def test_when_a_rank_dies_all_stop_and_its_error_comes_last(tmp_path, recipe, death, last_line):
    fault = "import moe_layers.layer as layer\n"
    fault += f"if os.environ['RANK'] == '1': layer.exchange = lambda *_: {death}"
    command = ["moe-layers", "train", recipe, *SMALL, "parallel.expert=2", f"out={tmp_path}/run"]
    result = run(*command, env=with_fault(tmp_path, fault), check=False, timeout=120)
    assert result.returncode == 1
    assert "error: rank 1 failed" in result.stdout
    assert result.stdout.splitlines()[-1] == last_line


@pytest.mark.parametrize(
    "recipe",
    [
        "fairseq_lm_sparse_tiny",
        pytest.param("megatron_gpt_sparse_tiny", marks=pytest.mark.megatron),
    ],
)
def test_verify_passes_on_a_shrunken_cluster_recipe(tmp_path, recipe):
    large = [
        "model.layers=48",
        "model.dim=8192",
        "model.heads=64",
        "moe.num_experts=128",
        "model.dropout=0.1",
    ]
    layout = ["parallel.expert=2", "parallel.tensor=2", "train.device=cpu"]
    output = run(
        "moe-layers", "verify", recipe, *large, "--shrink", "--steps=2", *layout, cwd=tmp_path
    ).stdout
    for shown in ("switched off: model.dropout", "expert 2, tensor 2", "gradients: experts", "OK"):
        assert shown in output
    assert not list(tmp_path.iterdir())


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
def test_verify_catches_a_planted_fault(tmp_path, recipe, layout, fault, caught):
    command = ["moe-layers", "verify", recipe, *SMALL, layout, "--steps", "1"]
    result = run(*command, env=with_fault(tmp_path, fault), check=False)
    assert result.returncode == 1
    assert caught <= mismatches(result.stdout), result.stdout
    assert "loss" not in mismatches(result.stdout)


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
