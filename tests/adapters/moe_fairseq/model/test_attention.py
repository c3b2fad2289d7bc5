"""Sparse self-attention in fairseq's encoder and decoder."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from moe_layers import SparseAttention
from support.fairseq_runs import DENSE_LM, DENSE_TRANSLATION, LM, TRANSLATION, build, train
from support.oracle import relative_error
from support.processes import FIXTURES

SPARSE = "--sparse-attention bigbird --sparse-attention-num-sliding-window-blocks 1"
INDEXER = (
    "--sparse-attention topk --sparse-attention-block 16 --sparse-attention-num-blocks 3 "
    "--sparse-attention-num-local-blocks 1 --sparse-attention-scorer indexer"
)
WINDOW = "--sparse-attention window --sparse-attention-size 9 --sparse-attention-first-tokens 2"
LONG_LM = f"{LM} --tokens-per-sample 128"
with_each_kind = pytest.mark.parametrize(
    "sparse", [SPARSE, WINDOW, INDEXER], ids=lambda x: x.split()[1]
)


def words(*shape):
    return torch.randint(4, 16, shape)


def sparse_layers(model):
    return [
        name[:16] for name, module in model.named_modules() if isinstance(module, SparseAttention)
    ]


@pytest.mark.parametrize(
    ("flags", "arch"), [(DENSE_LM, "transformer_lm"), (DENSE_TRANSLATION, "transformer")]
)
def test_a_dense_checkpoint_loads_and_a_dense_layout_gives_the_stock_model(data, flags, arch):
    stock, criterion, batch = build(data, f"{flags} --arch {arch}")
    model, _, _ = build(
        data, f"{flags} --arch moe_{arch} --sparse-attention dense --checkpoint-activations"
    )
    model.load_state_dict(stock.state_dict())
    assert len(sparse_layers(model)) == (2 if arch == "transformer_lm" else 4)
    losses = [criterion(one, batch)[0] for one in (model, stock)]
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    gradients = [
        {n: p.grad for n, p in one.named_parameters() if p.grad is not None}
        for one in (model, stock)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_flags_choose_the_stack_the_layers_and_the_layout(data):
    flags = (
        "--sparse-attention-in encoder --sparse-attention-layers 1 "
        "--sparse-attention-global-block-indices 0,2"
    )
    model, _, _ = build(data, f"{TRANSLATION} --sparse-attention longformer {flags}")
    assert sparse_layers(model) == ["encoder.layers.1"]
    attention = model.encoder.layers[1].self_attn.sparse
    assert (attention.causal, attention.pattern.global_block_indices) == (False, (0, 2))


@with_each_kind
def test_a_sentence_does_not_depend_on_its_batchs_padding(data, sparse):
    model = build(data, f"{TRANSLATION} {sparse}")[0].eval()
    source, target = words(1, 70), words(1, 50)
    alone = model(source, None, target)[0]
    for left in (5, 16, 43):
        padded = model(F.pad(source, (left, 0), value=1), None, F.pad(target, (0, left), value=1))[
            0
        ]
        torch.testing.assert_close(padded[:, :50], alone, atol=1e-5, rtol=1e-5)


@with_each_kind
def test_incremental_decoding_equals_the_full_pass(data, sparse):
    model, tokens, state = build(data, f"{LONG_LM} {sparse}")[0].eval(), words(2, 70), {}
    steps = [model.decoder(tokens[:, : t + 1], None, state)[0] for t in range(70)]
    torch.testing.assert_close(torch.cat(steps, 1), model(tokens)[0], atol=1e-5, rtol=1e-5)


@with_each_kind
def test_beam_search_scores_equal_those_of_the_full_pass(data, sparse):
    from fairseq.sequence_generator import SequenceGenerator

    model = build(data, f"{TRANSLATION} {sparse}")[0].eval()
    sources = [words(1, 60), words(1, 37)]
    batch = torch.cat([F.pad(source, (60 - source.shape[1], 0), value=1) for source in sources])
    search = SequenceGenerator(
        [model], model.decoder.dictionary, beam_size=3, min_len=40, max_len_b=45
    )
    found = search.generate(
        [model], {"net_input": {"src_tokens": batch, "src_lengths": torch.tensor([60, 37])}}
    )
    for source, hypotheses in zip(sources, found, strict=True):
        tokens = hypotheses[0]["tokens"]
        logits = model(source, None, tokens.roll(1)[None])[0][0]
        expected = logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        torch.testing.assert_close(
            hypotheses[0]["positional_scores"], expected, atol=1e-4, rtol=1e-4
        )


def test_a_resume_keeps_the_saved_layout_under_ema_and_dropout(data, tmp_path):
    flags = f"{LONG_LM} {SPARSE} --sample-break-mode none --attention-dropout 0.1 --store-ema"
    whole = train(data, f"{flags} --max-update 4", tmp_path / "whole")
    train(data, f"{flags} --max-update 2", tmp_path / "parts")
    assert (
        train(data, f"{flags} --max-update 4 --sparse-attention-seed 9", tmp_path / "parts")
        == whole
    )
    assert (
        train(data, f"{flags} --max-update 4 --sparse-attention-seed 9", tmp_path / "other")
        != whole
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--cross-self-attention --sparse-attention dense",
        "--sparse-attention-block 32",
        "--sparse-attention-in both --sparse-attention dense",
        "--sparse-attention big",
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(data, flags):
    with pytest.raises(ValueError, match=flags.split()[0]):
        build(data, f"{TRANSLATION} {flags}")


def test_the_checkpoint_of_format_1_resumes_with_its_own_layouts(data, tmp_path):
    shutil.copy(FIXTURES / "fairseq_sparse_format_1.pt", tmp_path / "checkpoint_last.pt")
    flags = f"{LM} --tokens-per-sample 96 --sample-break-mode none --batch-size 1 --max-update 6"
    lines = train(data, f"{flags} --sparse-attention bigbird --sparse-attention-seed 7", tmp_path)
    expected = torch.load(FIXTURES / "fairseq_sparse_format_1_results.pt")["next_losses"]
    assert [line["loss"] for line in lines] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("more", ["", "--checkpoint-activations --bf16"])
def test_a_dense_run_gains_indexers_whose_stages_survive_a_resume(data, tmp_path, more):
    def weights(folder):
        return torch.load(tmp_path / folder / "checkpoint_last.pt", weights_only=False)["model"]

    flags = f"{LONG_LM} --sample-break-mode none --weight-decay 0.5 {more}"
    flags += " --moe-routing-balancing-bias true --store-ema"
    train(data, f"{flags} --max-update 2", tmp_path / "dense")
    flags += f" {INDEXER} --sparse-attention-dense-steps 3"
    start = f"--finetune-from-model {tmp_path}/dense/checkpoint_last.pt"
    whole = train(data, f"{flags} {start} --max-update 5", tmp_path / "whole")
    train(data, f"{flags} {start} --max-update 2", tmp_path / "parts")
    dense, warmed = weights("dense"), weights("parts")
    del dense["decoder.embed_positions._float_tensor"]  # fairseq never initialises it
    torch.testing.assert_close({key: warmed[key] for key in dense}, dict(dense), atol=0, rtol=0)
    assert warmed["decoder.layers.0.self_attn.indexer.step"] == 2
    assert train(data, f"{flags} --max-update 5", tmp_path / "parts") == whole
    assert 0 < whole[2]["indexer_loss"] < whole[0]["indexer_loss"]
    assert 0 < whole[0]["indexer_recall"] < 1
    assert whole[3]["grad_norm"] > 2 * whole[2]["grad_norm"]


def test_an_indexers_loss_has_the_weight_of_the_criterions(data):
    from moe_fairseq.model.attention import indexer_losses

    flags = f"{LONG_LM} --sample-break-mode none {INDEXER} --sparse-attention-indexer-loss-weight 3"
    model, criterion, batch = build(data, flags)
    indexer_losses.watch(criterion, model)
    attention, found = model.decoder.layers[1].self_attn, []
    attention.sparse.register_forward_hook(lambda _, __, out: found.append(out.loss))
    loss, size, _ = criterion(model, batch)
    (expected,) = torch.autograd.grad(found[0], attention.indexer.q_weight, retain_graph=True)
    (8 * loss).backward()  # as under a loss scale
    assert relative_error(attention.indexer.q_weight.grad, expected * 8 * size * 3 / 2) < 2e-5
