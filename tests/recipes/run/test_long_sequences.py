"""Each host takes a step at 32,768 tokens on a CPU."""

import pytest

from moe_layers.monitoring.metrics import read_metrics
from support.processes import run_python

MEASURE = """
import resource, sys
from moe_recipes.cli import main
assert main(sys.argv[1:]) == 0
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.parametrize(
    "recipe",
    [
        "fairseq_lm_sparse_tiny",
        pytest.param("megatron_gpt_sparse_tiny", marks=pytest.mark.megatron),
    ],
)
@pytest.mark.slow
def test_a_step_takes_under_4_gib(tmp_path, recipe):
    settings = "data.sequence_length=32768 attention.block=64 train.steps=1 train.micro_batches=1"
    output = run_python(
        MEASURE, "train", recipe, *settings.split(), "train.device=cpu", f"out={tmp_path}"
    )
    (step,), _ = read_metrics(tmp_path / "metrics.jsonl")
    assert step["tokens"] == 32768
    assert int(output.stdout.split()[-1]) < 4 * 2**20  # in KiB
