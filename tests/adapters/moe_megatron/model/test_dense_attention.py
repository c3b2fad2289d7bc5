"""Dense attention in Megatron's `core_attention` slot."""

import pytest
import torch

from moe_layers.monitoring.gradient_dump import largest_differences
from support.megatron_flags import SPEC

DENSE = "support.megatron_dense"
LATENT = (
    "--multi-latent-attention --q-lora-rank 8 --kv-lora-rank 8 --qk-head-dim 6 "
    "--qk-pos-emb-head-dim 4 --v-head-dim 4 --qk-layernorm --position-embedding-type rope"
)
WINDOW = {"window_size": (4, 0), "window": 5}
# `stock=False` where Megatron's own module cannot do it, or in 0.16 drops a part of the mask.
CASES = {
    "causal": {},
    "grouped heads": {"num_query_groups": 2, "mask": "causal"},
    "documents": {"mask": "documents", "num_query_groups": 1},
    "any mask": {"mask": "random"},
    "padding": {"mask": "padding", "mask_type": "padding"},
    "causal padding": {"mask": "padding", "stock": False},
    "packed": {"mask": "packed", "num_query_groups": 2, "stock": False},
    "narrow values": {"value_dim": 4, "mask": "documents", "stock": False},
    "wide values": {"value_dim": 10, "stock": False},
    "scale": {"options": {"softmax_scale": 0.3}, "scale": 0.3},
    "layer scaling": {"apply_query_key_layer_scaling": True},
    "window": WINDOW | {"window_attn_skip_freq": 2},
    "skipped window": {"window_size": (4, 0), "window_attn_skip_freq": 3},
    "window in documents": WINDOW | {"mask": "documents", "stock": False},
    "window and padding": WINDOW | {"mask": "padding", "stock": False},
    "off by one": {"softmax_type": "off-by-one", "mask": "documents"},
    "sinks": {"softmax_type": "learnable", "num_query_groups": 2},
    "sinks and a window": WINDOW | {"softmax_type": "learnable"},
}


def assert_all_close(ours, *others):
    for other in others:
        torch.testing.assert_close(ours, other, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_match_the_oracle_and_megatrons_module(megatron, case):
    assert_all_close(*megatron.ranks(1).of(DENSE).beside_the_oracle(**CASES[case])[0])


@pytest.mark.parametrize("case", ["causal", "documents", "any mask", "packed", "window"])
def test_context_parallel_ranks_match_the_oracle(two_ranks, case):
    options = CASES[case] | {"stock": False, "context_parallel_size": 2, "value_dim": 4}
    for results in two_ranks.of(DENSE).beside_the_oracle(**options):
        assert_all_close(*results)


def test_dropout_draws_what_megatrons_module_draws(one_rank):
    ((ours, theirs),) = one_rank.of(DENSE).with_dropout()
    assert_all_close(ours, theirs)
    assert not torch.allclose(ours[0], ours[1])


def test_memory_grows_with_the_length_and_not_with_its_square(one_rank):
    (short,), (long,) = (one_rank.of(DENSE).bytes_kept(length) for length in (96, 768))
    assert long == pytest.approx([8 * size for size in short], rel=0.02)


def test_a_mask_that_changes_in_place_is_read_again(one_rank):
    assert_all_close(*one_rank.of(DENSE).after_changing_the_mask()[0])


def test_what_cannot_be_honoured_is_refused_by_name(one_rank):
    for name, message in one_rank.of(DENSE).refusals()[0].items():
        assert name in message


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("", "DenseCoreAttention"), ("--window-size [4,4]", "DotProductAttention")],
)
def test_megatrons_module_stays_only_where_it_does_more(one_rank, tiny, flags, expected):
    assert one_rank.of(DENSE).slots(f"{tiny} {SPEC} {flags}") == [{expected}]


@pytest.mark.parametrize("flags", ["--num-query-groups 2", "--window-size [3,0]", LATENT])
def test_the_kv_cache_gives_what_one_pass_gives(megatron, tiny, flags):
    assert_all_close(*megatron.ranks(1).of(DENSE).decoded_and_whole(f"{tiny} {SPEC} {flags}")[0])


def test_latent_attention_has_one_process_gradients_on_tensor_ranks(installed, tiny, tmp_path):
    """Megatron's own module is wrong in the rotary rows of `linear_kv_down_proj`."""
    split = "--tensor-model-parallel-size 2 --sequence-parallel"
    flags = f"{tiny} {LATENT} --disable-bias-linear"
    installed.ranks(1).on_layout(flags, 1, tmp_path / "one")
    installed.ranks(2).on_layout(f"{flags} {split}", 1, tmp_path / "two")
    assert max(largest_differences(tmp_path / "two", tmp_path / "one", 1).values()) < 2e-5


def test_a_norm_that_only_transformer_engine_has_is_refused(newest, tiny):
    (message,) = newest.ranks(1).refusal(f"{tiny} {SPEC} {LATENT} --q-lora-rank null")
    assert "--qk-layernorm without --q-lora-rank needs Transformer Engine" in message
