"""`moe-layers train`, in both hosts."""

import shlex

import pytest
from filelock import FileLock

from moe_layers.monitoring.metrics import read_metrics
from moe_recipes.cli import main
from moe_recipes.hosts import find_host
from moe_recipes.recipe.loading import load
from support.commands import SMALL
from support.faults import flip_bit_of_a_tensor
from support.processes import run

pytestmark = pytest.mark.parametrize(
    "recipe", ["fairseq_lm_tiny", pytest.param("megatron_gpt_tiny", marks=pytest.mark.megatron)]
)
LAST = {"fairseq_lm_tiny": "checkpoint_last.pt", "megatron_gpt_tiny": "iter_0000006"}


def metrics(out):
    return read_metrics(out / "metrics.jsonl")[0]


@pytest.mark.cold
@pytest.mark.slow
def test_the_tiny_recipe_learns_real_text(tmp_path, recipe):
    output = run("moe-layers", "train", recipe, "train.device=cpu", cwd=tmp_path).stdout
    lines = metrics(tmp_path / "runs" / recipe)
    assert [line["step"] for line in lines] == list(range(1, 101))
    assert 5 < lines[0]["loss"] < 7, "in nats, near log(256)"
    assert lines[-1]["loss"] < 0.7 * lines[0]["loss"]
    assert [sum(load) for load in lines[-1]["tokens_per_expert"]] == [2 * lines[-1]["tokens"]] * 2
    for shown in ("--lr 0.004", "100/100", "back end: cpp", "tokens per expert in MoE layer 2"):
        assert shown in output


@pytest.mark.slow
def test_stopping_and_resuming_changes_nothing(tmp_path, capsys, monkeypatch, recipe):
    text = tmp_path / "mon récit.txt"
    text.write_text("Über allen Gipfeln ist Ruh.\n")

    def train(out, *more):
        settings = [*SMALL, "model.dropout=0.1", f"data.text={text}", f"out={tmp_path / out}"]
        return main(["train", recipe, *settings, *more])

    assert train("whole") == train("in parts", "train.stop_after=3") == 0
    assert len(metrics(tmp_path / "in parts")) == 3
    with (tmp_path / "in parts/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 9}\n{"step": 5, "lo')  # as a killed run leaves it
    assert train("in parts") == 0
    assert metrics(tmp_path / "in parts") == metrics(tmp_path / "whole")
    assert str(tmp_path / "whole/metrics.jsonl") in shlex.split(
        capsys.readouterr().out.splitlines()[0]
    )

    folder = tmp_path / "in parts/checkpoints"
    flip_bit_of_a_tensor(folder / LAST[recipe])
    start = f"train.init_from={folder.parent}"
    assert train("in parts", "train.steps=9") == train("from it", start) == 2
    for words in (["eval"], ["generate", "--prompt=a"]):
        assert main([*words, str(folder.parent)]) == 2
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # `export` sets it
        assert main(["export", str(folder.parent), str(tmp_path / "a.onnx")]) == 2
    remedy = f"The newest whole checkpoint is {folder}/"
    assert capsys.readouterr().err.count(remedy) == 5

    assert train("whole") == 0
    assert "already at step 6" in capsys.readouterr().out
    assert train("whole", "train.steps=9", "moe.top_k=1") == 2
    assert "moe.top_k is 1 now and was 2" in capsys.readouterr().err
    text.write_text("Another text.")
    assert train("whole", "train.steps=9") == 2
    assert "the data is" in capsys.readouterr().err
    assert metrics(tmp_path / "in parts") == metrics(tmp_path / "whole")


@pytest.mark.quick
def test_a_dense_model_trains(tmp_path, recipe):
    assert main(["train", recipe, *SMALL, "moe=null", f"out={tmp_path}"]) == 0
    assert len(metrics(tmp_path)) == 6
    assert "tokens_per_expert" not in metrics(tmp_path)[0]


def test_the_hosts_error_is_the_last_thing_printed(tmp_path, capsys, recipe):
    assert main(["train", recipe, f"out={tmp_path}", "host_args=--no-such-flag"]) == 1
    assert "unrecognized arguments: --no-such-flag" in capsys.readouterr().err.splitlines()[-1]


def test_an_out_that_is_in_use_is_refused(tmp_path, capsys, recipe):
    with FileLock(tmp_path / ".lock"):
        assert main(["train", recipe, f"out={tmp_path}"]) == 2
    assert "in use by another run" in capsys.readouterr().err


@pytest.mark.slow
def test_a_diverged_run_fails_and_is_not_resumed_from(tmp_path, capsys, recipe):
    settings = [*SMALL, "train.lr=1e20", "train.warmup_steps=0", f"out={tmp_path}"]
    assert main(["train", recipe, *settings]) == 1
    assert "FloatingPointError" in capsys.readouterr().err.splitlines()[-1]
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()
    assert find_host(recipe.partition("_")[0]).saved_step(load(recipe, settings)) == 0
