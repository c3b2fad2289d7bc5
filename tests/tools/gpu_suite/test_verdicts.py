"""What the GPU check accepts as training and as a benchmark, and what it prints."""

import json
import math

import pytest
import torch

from gpu_suite import plan, verdicts
from gpu_suite.summary import summary
from moe_layers.kernels import select


def training(folder, losses, backend="triton", output=""):
    lines = [json.dumps({"loss": loss, "backend": backend}) + "\n" for loss in losses]
    (folder / "metrics.jsonl").write_text("".join(lines))
    return verdicts.of_training(folder, output).problems


def test_training_must_lower_the_loss_on_triton(tmp_path):
    assert not training(tmp_path, [5.5, 4, 3])
    assert training(tmp_path, [5.5, 4, 3], "torch") == ["the back end was torch, not triton"]
    assert training(tmp_path, []) == ["it trained no step"]
    for losses in ([5.5, 3, 5.4], [5.5, math.nan, 3]):
        assert training(tmp_path, losses) == ["the loss did not fall"]


def test_a_fallback_of_any_kernel_fails_the_training(tmp_path, monkeypatch):
    for name, empty in (("_chosen", {}), ("_warned", set()), ("failures", {})):
        monkeypatch.setattr(select, name, empty)
    with pytest.warns(RuntimeWarning) as warned:
        select.choose("auto", "absent", torch.device("cuda"), torch.bfloat16, None, None)
    assert training(tmp_path, [5.5, 3], output=str(warned[0].message))


def benchmark(folder, ours, peer=None, rejected=None):
    """A result as the runner makes it. With `rejected`, the step was tuned."""
    times = {"moe-layers": ours} | ({"transformers grouped_mm": peer} if peer else {})
    figures = {
        "results": {
            name: {"ms": ms, "tflops": 7420 / ms, "peak_mib": 9} for name, ms in times.items()
        },
        "left_out": {} if peer else {"transformers grouped_mm": "No module named 'transformers'"},
        "finished": True,
    }
    (folder / "tiles-0").mkdir(parents=True)
    (folder / "figures.json").write_text(json.dumps(figures))
    if rejected is not None:
        record = {"fastest": [64], "ms": [[[128], 2.5], [[64], 2.25]], "rejected": rejected}
        (folder / "tiles-0/project_in.json").write_text(json.dumps(record))
    verdict = verdicts.of_benchmark(folder, rejected is not None, "")
    status = "failed" if verdict.problems else "passed"
    return {"status": status, "seconds": 1, "exit_status": 0, "output": "", **verdict._asdict()}


def test_the_targets_stand_beside_what_was_reached(tmp_path):
    results = {
        plan.TRAINING: benchmark(tmp_path / "1", 20, 24),
        plan.FORWARD: benchmark(tmp_path / "2", 10),
        plan.TRAINING + plan.TUNED: benchmark(tmp_path / "3", 14, 28, [[["tma"], "wrong rows"]]),
    }
    lines = [" ".join(line.split()) for line in summary(results, rehearse=False).splitlines()]
    for expected in (
        "layer forward + backward, TFLOP/s 500 371.0 missed 530.0 met",
        "layer forward, TFLOP/s 480 742.0 met no figure",
        "layer forward + backward, x transformers 1.3 1.200 missed 2.000 met",
        "layer forward, x transformers 1.3 no figure no figure",
        "project_in: 2.5 2.25 -> 64",
        "transformers grouped_mm dropped out: No module named 'transformers'",
        "project_in: the tuner rejected ['tma']: wrong rows",
    ):
        assert expected in lines
    assert lines[-1] == "FAILED: 2 of 3 steps"


def test_the_summary_stays_short_and_names_every_step_when_all_fail(tmp_path):
    results = {}
    for number, step in enumerate(
        step for one in plan.Plan(tmp_path).stages() for step in one.steps
    ):
        result = benchmark(tmp_path / str(number), 20, 24, []) if "layer" in step.name else {}
        output = "a line of a traceback\n" * 900 + f"Error {number}!"
        ending = {"status": "failed", "seconds": 1, "exit_status": 1, "output": output, "note": ""}
        results[step.name] = result | ending
    text = summary(results, rehearse=False)
    assert len(text) < 10_000
    assert "371.0 missed" in text
    assert all(f"Error {number}!" in text for number in range(len(results)))
