"""A run that does not fit gets the estimate and a plain message."""

import json
import re
import sys

import pytest

from moe_recipes.cli import main
from moe_recipes.data.corpus import Corpus
from moe_recipes.hosts import find_host
from moe_recipes.hosts.costs import in_units
from moe_recipes.recipe.loading import load
from moe_recipes.run import memory
from support.commands import SMALL, command, refusal
from support.processes import run


def with_limit(monkeypatch, size, shared):
    monkeypatch.setattr(memory, "limits", lambda _: [memory.Limit(size, "it has {}", shared)])


@pytest.mark.parametrize("size", ["moe.hidden_dim=1000000", "data.sequence_length=30000000"])
def test_the_refusal_has_the_estimate_of_plan(tmp_path, size):
    settings = ["fairseq_lm_tiny", "moe.num_experts=4096", size, f"out={tmp_path}/run"]
    (layout,) = json.loads(command("plan", *settings, "--json"))["layouts"]
    planned, unit = in_units(layout["estimated_bytes"]["memory"]).split()
    for name in ("train", "verify"):
        found = re.search(rf"does not fit.* estimates ([\d.]+) {unit}", refusal(name, *settings))
        assert float(found[1]) == pytest.approx(float(planned), rel=0.02)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("megatron_mixtral_8x7b", 46.70e9),
        ("megatron_qwen3_30b_a3b", 30.53e9),
        ("megatron_deepseek_16b", 16.38e9),
        ("fairseq_translation_54b", 54.5e9),
    ],
)
def test_the_quick_count_is_near_the_published_one_and_fits_its_gpus(monkeypatch, name, published):
    host = find_host((recipe := load(name)).host, installed=False)
    rows = host.vocab_size(recipe, Corpus(recipe, is_read=False))
    weights = host.approximate_weights(recipe, rows)
    assert sum(weight.size for weight in weights) == pytest.approx(published, rel=2e-3)
    with_limit(monkeypatch, 80 << 30, shared=False)
    assert "80.0 GiB" in memory.require_room(recipe, host, rows, "cuda")
    with_limit(monkeypatch, 80 << 30, shared=True)
    with pytest.raises(ValueError, match="GiB for 8 processes"):
        memory.require_room(recipe, host, rows, "cpu")
    assert memory.require_room(load(name, ["train.check_memory=false"]), host, rows, "cpu")
    with_limit(monkeypatch, 32 << 30, shared=True)
    with pytest.raises(ValueError, match="for its fp32 weights"):
        memory.require_room_for_weights(recipe, host, "cpu")


@pytest.mark.parametrize("name", ["plan", "train"])
def test_an_attention_layout_that_cannot_fit_is_refused(tmp_path, name):
    settings = ["attention.max_seq_length=33554432", f"out={tmp_path}"]
    assert "layouts do not fit in memory" in refusal(name, "fairseq_lm_sparse_tiny", *settings)


def test_both_versions_of_cgroups_are_read_up_to_their_root(tmp_path):
    for name, text in {
        "proc/self/cgroup": "5:cpu:/job\n4:memory:/job/step\n0::/slice/job\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "100\n",
        "sys/fs/cgroup/slice/job/memory.max": "max\n",
        "sys/fs/cgroup/slice/memory.max": "200\n",
        "sys/fs/cgroup/memory.max": "300\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory.cgroup_limits(tmp_path)) == [100, 200, 300]


def under_ulimit(*words, **options):
    shell = ["bash", "-c", 'ulimit -v 16000000 && exec "$@"', "-"]
    return run(*shell, sys.executable, "-m", "moe_recipes", *words, warm=False, **options)


def test_ulimit_counts(tmp_path):
    words = ["train", "fairseq_lm_tiny", "moe.hidden_dim=330000", "train.device=cpu"]
    words += ["train.micro_batch=1", "data.sequence_length=2"]
    said = under_ulimit(*words, cwd=tmp_path, check=False).stdout
    smallest = min(limit.size for limit in memory.limits("cpu"))
    assert "does not fit in memory" in said
    assert "`ulimit -v` allows a process 15.3 GiB" in said or smallest < 16_000_000 * 1024


@pytest.mark.megatron
@pytest.mark.slow
def test_plan_allocates_no_weight():
    said = under_ulimit("plan", "megatron_mixtral_8x7b", "--devices=64").stdout
    assert "46,702,792,704 parameters" in said


def test_an_allocators_error_becomes_a_plain_message(tmp_path, capsys):
    """fairseq's own flag makes a weight that no address space holds, and the estimate misses it."""
    beyond = f"host_args=--decoder-output-dim {2**45}"
    assert main(["train", "fairseq_lm_tiny", *SMALL, beyond, f"out={tmp_path}"]) == 1
    said = capsys.readouterr().err
    assert re.search("ran out of memory.*`plan` estimates", said)
    assert "Traceback" not in said
