"""Recipes on several ranks."""

import pytest

from moe_layers.monitoring.metrics import read_metrics
from moe_recipes.cli import main
from support.faults import with_fault
from support.processes import run

MEGATRON = pytest.param("megatron_gpt_tiny", marks=pytest.mark.megatron)
in_both_hosts = pytest.mark.parametrize("recipe", ["fairseq_lm_tiny", MEGATRON])
SMALL = ["model.dim=16", "moe.hidden_dim=8", "train.device=cpu"]


@in_both_hosts
@pytest.mark.slow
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
@pytest.mark.slow
def test_when_a_rank_dies_all_stop_and_its_error_comes_last(tmp_path, recipe, death, last_line):
    fault = "import moe_layers.layer as layer\n"
    fault += f"if os.environ['RANK'] == '1': layer.run_stages = lambda *_: {death}"
    command = ["moe-layers", "train", recipe, *SMALL, "parallel.expert=2", f"out={tmp_path}/run"]
    result = run(*command, env=with_fault(tmp_path, fault), check=False, timeout=120)
    assert result.returncode == 1
    assert "error: rank 1 failed" in result.stdout
    assert result.stdout.splitlines()[-1] == last_line
