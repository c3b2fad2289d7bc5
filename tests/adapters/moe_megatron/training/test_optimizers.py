"""Muon moves each of our stacked experts as it moves one of Megatron's own."""

import pytest

from support.megatron_flags import SPEC
from support.oracle import assert_close

CASES = "support.megatron_optimizers"
SHARED = "--moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate"
GATED = "--swiglu --disable-bias-linear"
TENSOR = f"{GATED} --tensor-model-parallel-size 2 --sequence-parallel"
# Five Newton-Schulz steps magnify a rounding error up to 3.44 ** 5 = 480 times.
TOLERANCE = 1e-3


@pytest.mark.parametrize("flags", ["", f"{GATED} {SHARED}"], ids=["biases", "shared expert"])
def test_muon_matches_megatrons_own_layer(one_rank, tiny, flags):
    ((theirs, ours),) = one_rank.of(CASES).updates_beside_megatrons_own(f"{tiny} {flags}")
    assert_close(ours, theirs, TOLERANCE)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (f"{GATED} --expert-model-parallel-size 2", {}),
        (TENSOR, {"muon_tp_mode": "blockwise"}),
        (TENSOR, {"muon_tp_mode": "duplicated"}),
        (TENSOR, {"muon_tp_mode": "distributed"}),
    ],
)
def test_muon_matches_on_two_ranks(two_ranks, tiny, flags, settings):
    cases = two_ranks.of(CASES)
    for theirs, ours in cases.updates_beside_megatrons_own(f"{tiny} {flags}", **settings):
        assert_close(ours, theirs, TOLERANCE)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("muon", "--expert-model-parallel-size 2"), ("dist_muon", "--bf16 --clip-grad 0")],
)
def test_a_resumed_muon_run_repeats_the_uninterrupted_one(two_ranks, tiny, tmp_path, name, flags):
    """dist_muon only shares out the work, so it too must repeat plain Muon's run."""
    cases, flags = two_ranks.of(CASES), f"{tiny} {flags}"
    first, second = (cases.train(f"{flags} --save {tmp_path}", name, 2)[0] for _ in range(2))
    assert first + second == cases.train(flags, "muon", 4)[0]


def test_a_muon_run_whose_experts_had_adam_resumes(one_rank, tiny, tmp_path):
    cases = one_rank.of(CASES)
    cases.train(f"{tiny} --save {tmp_path}", "muon", 2, as_version_0_1=True)
    (resumed,) = cases.train(f"{tiny} --save {tmp_path}", "muon", 2)
    (whole,) = cases.train(tiny, "muon", 4, as_version_0_1=True)
    assert resumed[0] == whole[2]
    assert resumed[1] != whole[3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "soap"}, "--optimizer soap cannot"),
        ({"optimizer": "adaptive_muon"}, "--optimizer adaptive_muon cannot"),
        ({"optimizer": "muon", "muon_tp_mode": "layer_sharded"}, "--muon-tp-mode layer_sharded"),
    ],
)
def test_other_matrix_optimizers_are_refused_for_our_layer(one_rank, tiny, settings, message):
    cases = one_rank.of(CASES)
    assert message in cases.optimizer_refusal(f"{tiny} {SPEC}", **settings)[0]
    assert cases.optimizer_refusal(tiny, **settings) == ["nothing was refused"]
