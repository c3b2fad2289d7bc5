"""Saving and resuming in Megatron's distributed format."""

import shutil

import pytest
import torch

from support.megatron_flags import SPEC
from support.processes import FIXTURES


@pytest.mark.parametrize("more", ["", "--swiglu --moe-layer-freq [0,1] --bf16"])
def test_a_resumed_run_repeats_the_uninterrupted_one(one_rank, tiny, tmp_path, more):
    flags = f"{tiny} {SPEC} --hidden-dropout 0.1 --moe-dropout 0.1 {more}"
    (whole,) = one_rank.train(flags, 6)
    (first,) = one_rank.train(f"{flags} --save {tmp_path}", 3, save=True)
    (second,) = one_rank.train(f"{flags} --save {tmp_path}", 3)
    assert first + second == whole


@pytest.fixture
def format_1(tiny, tmp_path):
    """The flags that resume the fixture."""
    saved = shutil.copytree(FIXTURES / "megatron_format_1", tmp_path / "saved")
    return f"{tiny} {SPEC} --swiglu --save {saved}"


def test_the_checkpoint_of_format_1_resumes(one_rank, format_1):
    (records,) = one_rank.train(format_1, 3)
    expected = torch.load(FIXTURES / "megatron_format_1_results.pt")["next_losses"]
    assert [record["step"] for record in records] == [4, 5, 6]
    assert [record["loss"] for record in records] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "env", "message"),
    [
        ("--moe-router-topk 3", {}, "top_k is 3 here and 2 in the checkpoint"),
        ("--num-experts 8", {}, "num_experts is 8 here and 4"),
        ("--moe-layer-freq 2", {}, "--moe-layer-freq"),
        ("", {"MOE_MEGATRON_ACTIVATION": "geglu"}, "activation is 'geglu' here and 'swiglu'"),
        ("", {"MOE_MEGATRON_CAPACITY_FACTOR": "2"}, "capacity.factor is 2.0 here and None"),
    ],
)
def test_resuming_as_another_model_is_refused_by_name(one_rank, format_1, change, env, message):
    assert message in one_rank.refusal(f"{format_1} {change}", env=env)[0]


@pytest.mark.parametrize(
    ("saved", "now"),
    [("", SPEC), (SPEC, f"{SPEC} --moe-layer-freq 2"), (f"{SPEC} --moe-layer-freq 2", SPEC)],
)
def test_a_lenient_load_does_not_leave_a_layer_untrained(one_rank, tiny, saved, now):
    assert (
        "use the --spec and the --moe-layer-freq"
        in one_rank.lenient_load(f"{tiny} {saved}", f"{tiny} {now}")[0]
    )
