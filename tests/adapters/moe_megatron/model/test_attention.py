"""Sparse attention in Megatron's `core_attention` slot."""

import pytest
import torch

from support.megatron_flags import SPEC
from support.processes import FIXTURES

LONG = "--seq-length 96"
ROPE = "--position-embedding-type rope"
TOP_K = "--sparse-attention topk --sparse-attention-block 16 --sparse-attention-num-blocks 4"
INDEXER = f"{TOP_K} --sparse-attention-scorer indexer"
LATENT = f"{ROPE} --multi-latent-attention --rope-type rope --kv-lora-rank 8 --qk-head-dim 8 "
LATENT += "--qk-pos-emb-head-dim 4 --v-head-dim 6"
CASES = "support.megatron_attention"


def figures(records):
    return [record[key] for record in records for key in ("loss", "grad_norm")]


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
        ("--sparse-attention dense --window-size [4,0]", "dense would have no effect"),
        ("--sparse-attention window --window-size [4,4]", "looks ahead"),
        ("--sparse-attention window --window-size [4,0] --sparse-attention-size 4", "5 tokens"),
        ("--sparse-attention topk --sparse-attention-dense-steps 4", "with the scorer indexer"),
        (f"{INDEXER} --sparse-attention-indexer-pool 3", "a divisor of the attention's block"),
        (f"{INDEXER} {LATENT}", "multi_latent_attention=True cannot be used with"),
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


@pytest.mark.parametrize("mode", ["--sparse-attention sliding_window", TOP_K, INDEXER])
def test_static_batching_decodes_as_training_attends(megatron, tiny, mode):
    found = megatron.ranks(1).of(CASES).decoded_and_whole(f"{tiny} {SPEC} {LONG} {ROPE} {mode}")
    torch.testing.assert_close(*found[0], atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("model", "mode"),
    [
        ("--window-size [20,0] --softmax-type off-by-one", "window"),
        ("--window-size [7,0] --window-attn-skip-freq 2 --softmax-type learnable", "dense"),
        ("--window-size [7,0] --window-attn-skip-freq 2 --num-query-groups 2", "window"),
        (LATENT, "dense"),
    ],
)
def test_megatrons_own_flags_give_what_its_attention_gives(one_rank, tiny, model, mode):
    flags = f"{tiny} {LONG} {SPEC} {model} --attention-backend unfused"
    theirs, ours = one_rank.of(CASES).with_the_same_weights(flags, f"--sparse-attention {mode}", 3)[
        0
    ]
    assert figures(ours) == pytest.approx(figures(theirs), rel=2e-5)


def test_soft_capping_gives_what_megatrons_attention_gives(newest, tiny):
    flags = f"{tiny} {LONG} {SPEC} --attn-logit-softcapping 0.3"
    found = newest.ranks(1).of(CASES).with_the_same_weights(flags, "--sparse-attention dense", 3)
    assert figures(found[0][1]) == pytest.approx(figures(found[0][0]), rel=2e-5)


@pytest.mark.parametrize("more", ["--weight-decay 1 --moe-routing-balancing-bias true", "--bf16"])
def test_the_dense_stage_trains_the_indexers_alone_and_survives_a_resume(
    megatron, tiny, tmp_path, more
):
    ranks, flags = megatron.ranks(1), f"{tiny} {SPEC} {LONG} {ROPE} {more}"
    (dense,) = ranks.train(flags, 1)
    flags += f" {INDEXER} --sparse-attention-dense-steps 3"
    ((whole, moved),) = ranks.of(CASES).what_each_step_moves(flags, 5)
    assert [{"indexer" in name for name in step} for step in moved] == [{True}] * 3 + [
        {True, False}
    ] * 2
    assert whole[0]["loss"] == pytest.approx(dense[0]["loss"], rel=2e-3 if "bf16" in more else 2e-6)
    assert whole[2]["indexer_loss"] < whole[0]["indexer_loss"]
    assert 0.5 < whole[0]["indexer_recall"] < 1
    parts = [ranks.train(f"{flags} --save {tmp_path}", steps, save=True)[0] for steps in (2, 2, 1)]
    assert [record for part in parts for record in part] == whole


def test_a_dense_checkpoint_gains_sparse_attention_and_then_a_longer_length(
    one_rank, tiny, tmp_path
):
    flags, cases = f"{tiny} {SPEC} {LONG} {ROPE} --num-query-groups 2", one_rank.of(CASES)
    one_rank.train(f"{flags} --save {tmp_path}/dense", 2, save=True)
    (state,) = cases.state_at_the_start(f"{flags} {INDEXER} --seed 5 --load {tmp_path}/dense")
    own = {key.split("attention.")[-1]: one for key, one in state.items() if "layers.1." in key}
    groups = own["linear_qkv.weight"].view(2, 4, 4, 16)  # two queries, a key and a value
    torch.testing.assert_close(own["indexer.q_weight"], groups[:, :2].mean(1).flatten(0, 1))
    torch.testing.assert_close(own["indexer.k_weight"], groups[:, 2].mean(0))
    assert "--finetune" in one_rank.refusal(f"{flags} {INDEXER} --save {tmp_path}/dense")[0]

    flags += " --sparse-attention bigbird"
    one_rank.train(f"{flags} --load {tmp_path}/dense --save {tmp_path}/short", 1, save=True)
    short, long = (
        cases.state_at_the_start(f"{flags} --load {tmp_path}/short {more}")[0]
        for more in ("", "--seq-length 192 --sparse-attention-seed 3")
    )
    key = "decoder.layers.1.self_attention.core_attention.sparse.layout"
    assert long[key].shape == (1, 12, 12)
    assert torch.equal(long[key][:, :6, :6], short[key])
    assert long[key][0].diagonal().all()


def test_another_window_than_the_checkpoints_is_refused(one_rank, tiny, tmp_path):
    flags = f"{tiny} {SPEC} --save {tmp_path} --sparse-attention"
    one_rank.train(f"{flags} window --sparse-attention-size 5", 1, save=True)
    assert (
        "size=5, and here it is 6"
        in one_rank.refusal(f"{flags} window --sparse-attention-size 6")[0]
    )
    assert "saved with Window" in one_rank.refusal(f"{flags} bigbird")[0]


@pytest.mark.parametrize("mode", ["--sparse-attention bigbird", INDEXER])
def test_documents_on_context_ranks_equal_one_process(one_rank, two_ranks, tiny, mode):
    flags = f"{tiny} {SPEC} --seq-length 192 {ROPE} {mode}"
    (alone,) = one_rank.of(CASES).attend_to_documents(flags)
    torch.testing.assert_close(alone["packed"], alone["apart"])
    for found in two_ranks.of(CASES).attend_to_documents(f"{flags} --context-parallel-size 2"):
        for way in ("masked", "packed"):
            torch.testing.assert_close(found[way], alone[way][found[f"{way} tokens"]])
