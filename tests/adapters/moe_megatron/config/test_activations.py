"""Megatron's clamp, offset and quick GELU in our experts."""

import pytest

from moe_layers import GLU
from support.megatron_flags import SPEC
from support.oracle import assert_close

CLAMP, OFFSET = "--activation-func-clamp-value 0.75", "--glu-linear-offset 1"
SHARED = "--moe-shared-expert-intermediate-size 20 --disable-bias-linear"


@pytest.mark.parametrize(
    "flags",
    [f"--quick-geglu {CLAMP} {OFFSET}", f"--swiglu {CLAMP} {SHARED}"],
    ids=["gpt-oss", "deepseek-v4"],
)
def test_20_steps_match_megatrons_own_layer(megatron, tiny, flags):
    cases = megatron.ranks(1).of("support.megatron_activations")
    ((theirs, ours),) = cases.beside_megatrons_own(f"{tiny} --global-batch-size 4 {flags}", 20)
    assert ours["rerouted"].sum() <= 2
    assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-4)
    assert_close(ours["gradients"], theirs["gradients"])


@pytest.mark.parametrize(
    ("flags", "glu"),
    [
        (f"--swiglu {CLAMP} --moe-glu-clamp 3 --moe-glu-offset 2", GLU(clamp=3, offset=2)),
        (f"--swiglu {CLAMP} --moe-activation geglu", GLU(clamp=0.75)),
        (f"--swiglu {CLAMP} --moe-activation relu", GLU()),
    ],
)
def test_our_flags_make_the_experts_differ_from_the_dense_layers(one_rank, tiny, flags, glu):
    assert one_rank.describe(f"{tiny} {SPEC} {flags}")[0]["configs"][1].glu == glu


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (OFFSET, "drop --glu-linear-offset"),
        ("--gated-linear-unit --activation-func-clamp-value 0", "activation_func_clamp_value=0"),
    ],
)
def test_what_has_no_meaning_is_refused(one_rank, tiny, flags, message):
    assert message in one_rank.refusal(f"{tiny} {SPEC} {flags}")[0]
