"""The one command for a GPU: its plan, and as much of a rehearsal as is quick."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpu_check
from gpu_suite import plan
from gpu_suite.environment import environment
from gpu_suite.runner import GRACE_SECONDS
from moe_recipes import cli
from moe_recipes.recipe.loading import load
from support.processes import ROOT, run


def steps_of(folder, **options):
    return {step.name: step for one in plan.Plan(folder, **options).stages() for step in one.steps}


@pytest.mark.slow
def test_a_bare_checkout_finds_its_hosts_and_patches_fairseq(tmp_path):
    code = (
        "import site, sys; site.sethelper(); sys.path.append(sys.argv[1])\n"
        "import sitecustomize, fairseq\n"
        "from moe_recipes.hosts import find_host; find_host('fairseq')"
    )
    # -S leaves out the .pth files, and with them this project's installation.
    packages = next(path for path in sys.path if path.endswith("site-packages"))
    command = [sys.executable, "-S", "-c", code, packages]
    assert subprocess.run(command, env=environment(tmp_path), timeout=300).returncode == 0


def test_the_plan_for_a_gpu(tmp_path):
    assert plan.Plan(tmp_path).seconds + GRACE_SECONDS < 480
    steps = steps_of(tmp_path)
    commands = {
        name: cli._parser().parse_args(step.command[3:])
        for name, step in steps.items()
        if step.command[:3] == plan.CLI
    }
    for name in plan.RECIPES:
        recipe = load(name, commands[f"train: {name}"].overrides)
        assert (recipe.train.precision, recipe.train.device) == ("bf16", "cuda")
        assert recipe.host == "megatron" or "nccl" in recipe.host_args
    for name in (plan.TRAINING, plan.FORWARD):
        assert [*steps].index(name) < [*steps].index(plan.TRAINING + plan.TUNED)
        assert commands[name + plan.TUNED].tune and not commands[name].tune
    assert commands["layer, decoding"].cuda_graph
    rehearsed = steps_of(tmp_path, rehearse=True)
    assert {re.sub(r" \d/\d$", "", name) for name in steps} == {*rehearsed}


@pytest.mark.slow
def test_it_runs_exactly_the_files_that_have_gpu_tests(tmp_path):
    listed = run(
        sys.executable, "-m", "pytest", "--cold", "--collect-only", "-qq", "-m", "gpu", cwd=ROOT
    )
    marked = {ROOT / name for name in re.findall(r"^(tests/\S+\.py): \d+$", listed.stdout, re.M)}
    tests = [step for name, step in steps_of(tmp_path).items() if name.startswith(plan.TESTS)]
    assert {Path(step.command[-1]) for step in tests} == marked
    assert {*plan.PARTS} < {file.stem for file in marked}


@pytest.mark.slow
def test_a_rehearsal_of_compiling_timing_and_tuning(tmp_path):
    only = f"--only={plan.FORWARD}(, tuned)?$"
    check = [sys.executable, ROOT / "tools/gpu_check.py", "--rehearse", only]
    printed = run(*check, cwd=tmp_path, timeout=580).stdout
    report = json.loads((tmp_path / "gpu-results.json").read_text())
    assert printed.endswith("\n".join(report["summary"]) + "\n")
    compiled, untuned, tuned = [*report["steps"].values()][-3:]
    assert untuned["figures"]["backend"] == "triton" and not untuned["figures"]["tuning"]
    assert "transformers grouped_mm" in untuned["figures"]["results"]
    timed = sum(len(record["ms"]) for record in tuned["figures"]["tuning"].values())
    assert int(compiled["note"].split()[0]) >= timed > 2


def test_without_a_gpu_it_fails_at_once_with_the_remedy(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(gpu_check, "WHEELS", tmp_path / "none")
    assert gpu_check.main(["--out", str(tmp_path / "results.json")]) == 1
    assert "finds no GPU: check the driver, or use --rehearse" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--wheels=absent", "make gpu-wheels"),
        ("--out=absent/results.json", "cannot be written"),
        ("--only=absent", "matches no step"),
        ("--only=(", "no regular expression"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(tmp_path, monkeypatch, capsys, flag, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        gpu_check.main([flag])
    assert message in capsys.readouterr().err and not [*tmp_path.iterdir()]
