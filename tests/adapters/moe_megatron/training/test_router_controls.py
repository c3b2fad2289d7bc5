"""Forced load balancing and router replay, beside Megatron's own layer."""

import pytest
import torch

from support.oracle import assert_close

CASES = "support.megatron_routers"
FORCED, REPLAY = "--moe-router-force-load-balancing", "--moe-enable-routing-replay"
SELECTIVE = "--recompute-granularity selective --recompute-modules moe"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
BIAS = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
SHORT = "--global-batch-size 4"


def assert_trained_alike(theirs, ours):
    assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-4)
    assert_close(ours["gradients"], theirs["gradients"])
    assert_close(ours["logged"], theirs["logged"])
    torch.testing.assert_close(ours["biases"], theirs["biases"], atol=0, rtol=0)


@pytest.mark.parametrize("flags", [f"--moe-z-loss-coeff 0.01 {SELECTIVE}", BIAS])
def test_forced_load_balancing(megatron, tiny, flags):
    (both,) = megatron.ranks(1).of(CASES).trained(f"{tiny} {SHORT} {FORCED} {flags}", 20)
    assert_trained_alike(*both)


def test_each_expert_parallel_rank_draws_what_megatrons_does(megatron, tiny):
    flags = f"{tiny} {SHORT} {FORCED} --expert-model-parallel-size 2"
    for both in megatron.ranks(2).of(CASES).trained(flags, 2):
        assert_trained_alike(*both)


@pytest.mark.parametrize("flags", ["2", f"-2 {FORCED}"])
def test_a_forced_bias(newest, tiny, flags):
    flags = f"{tiny} {SHORT} --moe-router-force-biased {flags}"
    assert_trained_alike(*newest.ranks(1).of(CASES).trained(flags, 20)[0])


@pytest.mark.parametrize(
    "flags", [f"{SELECTIVE} --moe-expert-capacity-factor 0.8", f"{FULL} {BIAS}"]
)
def test_replay(megatron, tiny, flags):
    flags = f"{tiny} {SHORT} {REPLAY} {flags}"
    ((theirs, ours),) = megatron.ranks(1).of(CASES).trained_on_replayed_routes(flags, 20)
    assert_trained_alike(theirs, ours)
    assert ours["left"] == theirs["left"] == [0, 0]


def test_replay_in_chunks(newest, tiny):
    flags = f"{tiny} {SHORT} {REPLAY} {SELECTIVE} --mlp-chunks-for-training 3"
    assert_trained_alike(*newest.ranks(1).of(CASES).trained_on_replayed_routes(flags, 2)[0])


@pytest.mark.parametrize("flags", ["", "--moe-expert-capacity-factor 0.5"])
def test_the_record_is_sequence_first_and_before_any_drop(megatron, tiny, flags):
    ((theirs, ours),) = megatron.ranks(1).of(CASES).recorded(f"{tiny} {SHORT} {REPLAY} {flags}")
    assert [len(choices) for choices in ours] == [32, 32, 3, 3]
    torch.testing.assert_close(ours, theirs)


def test_padding_is_recorded_as_valid_choices_and_wrong_data_is_refused(one_rank, tiny):
    ((choices, outputs, errors),) = one_rank.of(CASES).with_padding_and_wrong_data(
        f"{tiny} {REPLAY}"
    )
    assert choices.max() < 4
    torch.testing.assert_close(*outputs, atol=0, rtol=0)
    assert "call RouterReplay.set_replay_data" in errors[0]
    assert "have shape [15, 2]: they must be [12, 2]" in errors[1]
