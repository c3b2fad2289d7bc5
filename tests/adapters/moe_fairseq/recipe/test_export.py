"""`moe-layers export` on what fairseq saved."""

import onnxruntime
import pytest
import torch

from moe_recipes.cli import main
from support.fairseq_runs import LM, TRANSLATION, build, load, train
from support.processes import FIXTURES


@pytest.fixture(autouse=True)
def visible_devices_are_restored(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_onnx_runtime_matches_the_model_on_a_padded_batch(data, tmp_path):
    flags = f"{LM} --moe-freq 2 --moe-preset fairseq"
    train(data, f"{flags} --max-update 3", tmp_path)
    target = tmp_path / "model.onnx"
    assert main(["export", str(tmp_path), str(target)]) == 0
    tokens = build(data, flags)[2]["net_input"]["src_tokens"]
    assert (tokens == 1).any()
    found = onnxruntime.InferenceSession(target).run(["logits"], {"tokens": tokens.numpy()})[0]
    expected = load(tmp_path / "checkpoint_last.pt", data)(tokens)[0]
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=0)


def test_what_cannot_be_exported_is_refused_by_name(data, tmp_path, capsys):
    train(data, f"{TRANSLATION} --max-update 1", tmp_path)
    (tmp_path / "taken.onnx").write_text("mine")
    sparse = FIXTURES / "fairseq_sparse_format_1.pt"
    for source, target, more, message in (
        (tmp_path, "model.onnx", [], "--task translation"),
        (sparse, "model.onnx", ["--data", str(data)], "--sparse-attention"),
        (sparse, "model.onnx", ["--data", str(tmp_path)], "has no dict.txt"),
        (sparse, "taken.onnx", [], "--overwrite"),
        (tmp_path / "taken.onnx", "model.onnx", [], "taken.onnx is truncated or corrupt"),
        (data, "model.onnx", [], "holds no checkpoint"),
    ):
        assert main(["export", str(source), str(tmp_path / target), *more]) == 2
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("*.onnx")] == ["taken.onnx"]
