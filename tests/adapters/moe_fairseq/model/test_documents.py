"""`--document-ends`: a packed sequence gives what each of its documents gives alone."""

import onnxruntime
import pytest
import torch

from moe_layers.options import ConfigError
from moe_recipes.cli import main
from support.fairseq_runs import LM, TRANSLATION, build, load, train

END, PAD = 4, 1
LONG = f"{LM} --moe-freq 2 --tokens-per-sample 128"
SPARSE = "--sparse-attention-block 16 --sparse-attention"
MODELS = {
    "dense": "",
    "learned positions, recomputed": "--decoder-learned-pos --checkpoint-activations",
    "window, in one layer": "--sparse-attention window --sparse-attention-size 5 "
    "--sparse-attention-layers 0 --checkpoint-activations",
    "fixed": f"{SPARSE} fixed --sparse-attention-num-local-blocks 2",
    "indexer": f"{SPARSE} topk --sparse-attention-num-blocks 3 --sparse-attention-scorer indexer "
    "--sparse-attention-num-local-blocks 1",
}


def documents(*lengths):
    return [torch.cat([torch.randint(5, 16, (n - 1,)), torch.tensor([END])]) for n in lengths]


@pytest.mark.parametrize("name", MODELS)
def test_packed_documents_equal_each_alone_in_a_model_without_the_flag(data, name):
    torch.manual_seed(0)
    masked = build(data, f"{LONG} {MODELS[name]} --document-ends {END}")[0].eval()
    plain = build(data, f"{LONG} {MODELS[name]}")[0].eval()
    plain.load_state_dict(masked.state_dict())
    rows = [documents(7, 1, 70, 12), documents(19, 66)]
    tokens = torch.nn.utils.rnn.pad_sequence([*map(torch.cat, rows)], True, PAD)
    found = masked(tokens)[0][tokens != PAD]
    masked(tokens.flip(0))  # recomputation must not take the documents of a later batch
    expected = torch.cat([plain(one[None])[0][0] for row in rows for one in row])
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    weights = torch.randn_like(found) / 100
    for logits in (found, expected):
        (logits * weights).sum().backward()
    for ours, theirs in zip(masked.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-5, rtol=1e-4)
    with torch.no_grad():
        state, short = {}, tokens[:, :24]
        cached = [masked.decoder(short[:, :n], incremental_state=state)[0] for n in range(1, 25)]
        torch.testing.assert_close(torch.cat(cached, 1), masked(short)[0], atol=2e-5, rtol=0)


def test_the_checkpoint_and_its_export_keep_the_documents_apart(data, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = f"{LM} --moe-freq 0 --moe-expert-count 0 --decoder-layers 1 --document-ends 2,{END}"
    train(data, f"{flags} --max-update 1", tmp_path)
    target = tmp_path / "model.onnx"
    assert main(["export", str(tmp_path), str(target)]) == 0
    parts, model = documents(5, 3, 6), load(tmp_path / "checkpoint_last.pt", data)
    parts[1][-1] = 2
    tokens = {"tokens": torch.cat(parts)[None].numpy()}
    found = onnxruntime.InferenceSession(target).run(["logits"], tokens)[0]
    expected = torch.cat([model(one[None])[0] for one in parts], 1)
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=0)


def test_what_has_no_documents_is_refused(data):
    for flags, said in (
        (f"{TRANSLATION} --document-ends 2", "is for fairseq's transformer_lm"),
        (f"{LM} --document-ends 16", "below 16"),
        (f"{LM} --document-ends </s>", "That of </s> is 2"),
    ):
        with pytest.raises(ConfigError, match=said):
            build(data, flags)
