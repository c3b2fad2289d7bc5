"""Saving and resuming in Megatron's distributed format."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from moe_layers import inspect_checkpoint
from moe_layers.checkpoint.files import distcp
from support.megatron_flags import SPEC
from support.processes import FIXTURES


@pytest.mark.parametrize("more", ["", "--swiglu --moe-layer-freq [0,1] --bf16"])
def test_a_resumed_run_repeats_the_uninterrupted_one(one_rank, tiny, tmp_path, more):
    flags = f"{tiny} {SPEC} --hidden-dropout 0.1 --moe-dropout 0.1 {more}"
    (whole,) = one_rank.train(flags, 6)
    (first,) = one_rank.train(f"{flags} --save {tmp_path}", 3, save=True)
    (second,) = one_rank.train(f"{flags} --save {tmp_path}", 3)
    assert first + second == whole


@pytest.mark.parametrize("precision", ["", "--bf16"])
def test_a_run_gains_and_loses_the_distributed_optimizer(megatron, tiny, tmp_path, precision):
    rank, flags = megatron.ranks(1), f"{tiny} {SPEC} --swiglu --moe-layer-freq [0,1] {precision}"
    (whole,), moved = rank.train(flags, 6), []
    for more in ("", "--use-distributed-optimizer", ""):
        moved += rank.train(f"{flags} {more} --save {tmp_path}", 2, save=True)[0]
    assert [one["loss"] for one in moved] == pytest.approx([one["loss"] for one in whole], abs=1e-5)


def test_the_printed_flags_rebuild_multi_token_prediction(one_rank, tiny, tmp_path):
    model = "--mtp-num-layers 1 --mtp-loss-scaling-factor 0.3 --position-embedding-type rope"
    flags = f"{tiny} {SPEC} {model} --moe-experts-per-layer 4,6 --save {tmp_path}"
    ((record,),) = one_rank.train(flags, 1, save=True)
    assert [len(counts) for counts in record["tokens_per_expert"]] == [4, 6, 6]
    ((_, said),) = one_rank.command("inspect", tmp_path)
    assert "--mtp-loss-scaling-factor 0.3" in said
    assert re.search(r"--moe-experts-per-layer 4,6\s", said)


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


@pytest.mark.parametrize(
    "more",
    [
        "--swiglu --disable-bias-linear --moe-shared-expert-intermediate-size 8 "
        "--moe-router-score-function sigmoid --moe-router-enable-expert-bias",
        "--moe-layer-freq [0,1] --use-distributed-optimizer",
    ],
)
def test_a_run_gains_and_loses_the_spec(one_rank, tiny, tmp_path, more):
    (whole,) = one_rank.train(f"{tiny} {more}", 6)
    moved = [
        record["loss"]
        for spec in ("", SPEC, "")
        for record in one_rank.train(f"{tiny} {more} {spec} --save {tmp_path}", 2, save=True)[0]
    ]
    assert moved == pytest.approx([record["loss"] for record in whole], abs=1e-5)


def test_our_checkpoint_has_every_key_that_megatrons_own_layer_asks_for(one_rank, tiny, tmp_path):
    """Without --spec, the stock script loads it with none of our code."""
    flags = f"{tiny} --disable-bias-linear --moe-shared-expert-intermediate-size 8"
    keys = []
    for name, spec in (("theirs", ""), ("ours", SPEC)):
        one_rank.train(f"{flags} {spec} --save {tmp_path / name}", 1, save=True)
        tensors, objects, _ = distcp.read(tmp_path / name / "iter_0000001")
        keys.append({*objects, *((key, tensor.shape) for key, tensor in tensors.items())})
    assert keys[0] ^ keys[1] == {("decoder.layers.mlp.version_stamp", (2, 2048))}


@pytest.mark.parametrize(
    ("saved", "now", "message"),
    [
        ("", SPEC, "flat buckets of Megatron's own layer"),
        (SPEC, "", "optimizer.distributed.dp_group_idx"),
        (SPEC, SPEC, "nothing was refused"),
    ],
)
def test_flat_buckets_never_pass_between_the_two_layers(
    one_rank, tiny, tmp_path, saved, now, message
):
    """They are the stock script's default. Their sizes agree, and their order does not."""
    flags = f"{tiny} --use-distributed-optimizer"
    assert message in one_rank.pass_buckets(f"{flags} {saved}", f"{flags} {now}", tmp_path)[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (f"{SPEC} --moe-routing-scale 2 --rotary-base 7", "rotary_base is 7 here and 10000"),
        ("", "routing.scale is 1.0 here and 2.0"),
    ],
)
def test_a_change_that_no_shape_shows_is_refused(one_rank, tiny, tmp_path, change, message):
    one_rank.train(f"{tiny} {SPEC} --moe-routing-scale 2 --save {tmp_path}", 1, save=True)
    assert message in one_rank.refusal(f"{tiny} {change} --save {tmp_path}")[0]


def test_a_truncated_shard_is_named_with_the_newest_whole_checkpoint(one_rank, format_1):
    one_rank.train(format_1, 1, save=True)
    os.truncate(shard := min(Path(format_1.split()[-1]).glob("iter_0000004/*.distcp")), 900)
    (message,) = one_rank.refusal(format_1)
    assert re.search(f"{shard} is truncated.*iter_0000003: to resume from it, write 3", message)


@pytest.mark.parametrize(
    "flag",
    [
        "--rotary-interleaved",
        "--moe-router-score-function sigmoid",
        "--moe-shared-expert-intermediate-size 8",
    ],
)
def test_a_flag_of_megatrons_own_layer_is_printed_and_never_forgotten(
    one_rank, tiny, tmp_path, flag
):
    flags = f"{tiny} --disable-bias-linear --save {tmp_path}"
    one_rank.train(f"{flags} {flag}", 1, save=True)
    assert flag in " ".join(inspect_checkpoint(tmp_path).flags)
    assert flag.split()[0][2:].replace("-", "_") in one_rank.refusal(f"{flags} {SPEC}")[0]


def test_without_its_tracker_a_run_still_resumes(one_rank, format_1):
    Path(format_1.split()[-1], "latest_checkpointed_iteration.txt").unlink()
    assert one_rank.train(format_1, 1)[0][0]["step"] == 4
