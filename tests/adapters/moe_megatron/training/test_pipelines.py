"""Interleaved pipelines, custom layouts and context parallelism, on both versions of Megatron."""

import pytest
import torch

from support.megatron_flags import SPEC
from support.megatron_matching import assert_same_gradients, assert_same_training, column

MODEL = (
    "--swiglu --disable-bias-linear --position-embedding-type rope --global-batch-size 4 "
    "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-z-loss-coeff 0.01"
)
DEEP = "--num-layers 4 --moe-layer-freq [0,1,0,1] --mtp-num-layers 1"
PIPELINE, CONTEXT = "--pipeline-model-parallel-size 2", "--context-parallel-size 2"
INTERLEAVED = f"{PIPELINE} --virtual-pipeline-model-parallel-size 2"
LAYOUTS = {
    "interleaved": (DEEP, INTERLEAVED),
    "custom": (DEEP, f"{PIPELINE} --pipeline-model-parallel-layout Et|tt||tmL"),
    "context": ("", CONTEXT),
    "context and experts": (
        "--moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 0.05 0.5",
        f"{CONTEXT} --expert-model-parallel-size 2",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_20_steps_with_biases_and_logs_match_one_process(megatron, tiny, tmp_path, layout):
    model, sizes = LAYOUTS[layout]

    def train(size, more):
        flags = f"{tiny} {MODEL} {model} {more} --gradients-dir {tmp_path / str(size)}"
        return megatron.ranks(size).of("support.megatron_stacks").biases_and_logs(flags, 20)

    ((expected, biases, logged),), found = train(1, ""), train(2, sizes)
    assert_same_gradients(tmp_path / "2", tmp_path / "1")
    assert len(biases) == (3 if model == DEEP else 2)
    assert all(bias.any() for bias in biases.values())
    assert {index for _, some, _ in found for index in some} == biases.keys()
    for records, some, summed in found:
        for key in ("loss", "balance_loss", *(["mtp_loss"] if model == DEEP else [])):
            assert column(records, key) == pytest.approx(column(expected, key), abs=1e-4)
        assert column(records, "tokens_per_expert") == column(expected, "tokens_per_expert")
        assert all(torch.equal(bias, biases[index]) for index, bias in some.items())
        torch.testing.assert_close(summed, logged, rtol=2e-5, atol=0)


@pytest.mark.parametrize(
    "more",
    [
        f"{DEEP} {PIPELINE} --pipeline-model-parallel-layout Et|tt|t|mL",
        f"{CONTEXT} --mtp-num-layers 1 --moe-router-load-balancing-type seq_aux_loss",
    ],
    ids=["prediction on a stage of its own", "context"],
)
def test_20_steps_match_megatrons_own_layer(megatron, tiny, more):
    assert_same_training(megatron.ranks(2).beside_megatrons_own(f"{tiny} {MODEL} {more}", 20))


def test_a_run_moves_between_interleaved_stages_and_one_process(megatron, tiny, tmp_path):
    flags = f"{tiny} {MODEL} {DEEP} {SPEC} --use-distributed-optimizer"
    (whole,) = megatron.ranks(1).train(flags, 6)
    flags += f" --save {tmp_path}"
    moved = megatron.ranks(2).train(f"{flags} {INTERLEAVED}", 2, save=True)[0]
    moved += megatron.ranks(1).train(flags, 2, save=True)[0]
    moved += megatron.ranks(2).train(f"{flags} {INTERLEAVED}", 2)[0]
    assert column(moved, "loss") == pytest.approx(column(whole, "loss"), abs=1e-4)
