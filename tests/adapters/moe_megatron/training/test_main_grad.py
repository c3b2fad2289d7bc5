"""Gradient-accumulation fusion, beside the gradients that Megatron's own hooks add up."""

import pytest
import torch

from support.oracle import assert_close

MODEL = "--swiglu --disable-bias-linear --moe-shared-expert-intermediate-size 8"
SPLIT = "--expert-model-parallel-size 2"


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--overlap-grad-reduce",
        "--overlap-grad-reduce --use-distributed-optimizer --bf16",
        f"--overlap-grad-reduce {SPLIT} --moe-exchange-chunks 3",
        f"--overlap-grad-reduce {SPLIT} --recompute-granularity selective --recompute-modules moe",
    ],
)
def test_the_kernels_add_into_main_grad(two_ranks, tiny, flags):
    for fused, plain in two_ranks.with_and_without_fusion(f"{tiny} {MODEL} {flags}"):
        # Unfused, each microbatch's gradient is rounded to bf16 on its way.
        assert_close(fused, plain, torch.finfo(torch.bfloat16).eps if "bf16" in flags else 1e-6)


def test_a_compiled_microbatch_after_an_eager_one_is_not_lost(one_rank, tiny):
    assert_close(*one_rank.with_compiled_microbatches(f"{tiny} {MODEL}")[0])
