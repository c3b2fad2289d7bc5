"""Sparse attention in Megatron's `core_attention` slot."""

import pytest
import torch

from support.megatron_flags import SPEC
from support.processes import FIXTURES

LONG = "--seq-length 96"


@pytest.mark.parametrize(
    ("more", "fields"),
    [
        ("--num-query-groups 2 --position-embedding-type rope --softmax-scale 0.3", {}),
        (
            "--recompute-granularity selective",
            {"num_moe_experts": None, "moe_ffn_hidden_size": None},
        ),
    ],
    ids=["with MoE", "without"],
)
def test_a_dense_layout_matches_megatrons_own_attention(one_rank, tiny, more, fields):
    flags = f"{tiny} {SPEC} {LONG} {more}"
    (theirs,), (ours,), (sparse,) = (
        one_rank.train(f"{flags} {mode}", 10, **fields)
        for mode in ("", "--sparse-attention dense", "--sparse-attention sliding_window")
    )
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in ours] == pytest.approx(
            [line[key] for line in theirs], rel=2e-5
        )
    assert abs(sparse[0]["loss"] - theirs[0]["loss"]) > 1e-4


def test_one_sparse_layer_resumes_exactly_and_is_never_forgotten(one_rank, tiny, tmp_path):
    dense = f"{tiny} {SPEC} {LONG} --attention-dropout 0.2 --recompute-granularity selective"
    flags = f"{dense} --sparse-attention bigbird --sparse-attention-layers 1"
    (whole,) = one_rank.train(flags, 4)
    (first,) = one_rank.train(f"{flags} --save {tmp_path}", 2, save=True)
    assert first + one_rank.train(f"{flags} --save {tmp_path}", 2)[0] == whole
    assert (
        "layout_of_layer_1: use the --sparse-attention"
        in one_rank.refusal(f"{dense} --save {tmp_path}")[0]
    )


def test_each_document_starts_the_layout_anew(one_rank, tiny):
    flags = f"{tiny} {SPEC} {LONG} --sparse-attention sliding_window"
    ((masked, packed, apart, refused),) = one_rank.attend_to_documents(flags)
    assert torch.equal(masked, apart)
    assert torch.equal(packed, apart)
    assert "only a causal attention_mask" in refused


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sparse-attention dense --window-size [4,0]", "window_size="),
        ("--sparse-attention dense --softmax-type learnable", "softmax_type="),
        ("--sparse-attention-block 32", "would have no effect: add --sparse-attention"),
        ("--sparse-attention dense --sparse-attention-layers 2", "use some of 0 to 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(one_rank, tiny, flags, message):
    assert message in one_rank.refusal(f"{tiny} {SPEC} {flags}")[0]


def test_the_checkpoint_of_format_1_resumes_with_its_own_layouts(one_rank, tiny):
    flags = f"{tiny} {SPEC} {LONG} --swiglu --sparse-attention bigbird --sparse-attention-seed 7"
    (records,) = one_rank.train(f"{flags} --save {FIXTURES / 'megatron_sparse_format_1'}", 3)
    expected = torch.load(FIXTURES / "megatron_sparse_format_1_results.pt")["next_losses"]
    assert [record["loss"] for record in records] == pytest.approx(expected, rel=1e-5)


def test_no_mask_and_no_inference_path_is_passed_over(one_rank, tiny):
    flags = f"{tiny} {SPEC} {LONG} --sparse-attention sliding_window"
    (found,) = one_rank.attention_refusals(flags)
    assert "drop --no-create-attention-mask-in-dataloader" in found.pop("reset without a mask")
    assert "pad on the right" in found.pop("padding first")
    assert "dynamic batching cannot be used with --sparse-attention" in found.pop("dynamic")
    assert "flash_decode cannot be used with --sparse-attention" in found.pop("flash_decode")
    assert found == {"padding last": None, "reset with a mask": None}


def test_static_batching_decodes_as_training_attends(one_rank, tiny):
    flags = f"{tiny} {SPEC} {LONG} --sparse-attention sliding_window"
    torch.testing.assert_close(*one_rank.decoded_and_whole(flags)[0], atol=2e-5, rtol=0)
