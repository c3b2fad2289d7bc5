"""What every conversion promises."""

import os
import pickle
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file

from moe_layers import (
    convert_checkpoint,
    inspect_checkpoint,
)
from support.processes import FIXTURES

PEERS = FIXTURES / "peers"
FILES = "{rank}-of-{size}.ckpt"
RELU = {"top_k": 2, "activation": "relu"}


@pytest.fixture
def tutel(tmp_path):
    return shutil.copytree(PEERS / "tutel_0_1_later", tmp_path / "tutel")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("source", "target", "options", "message"),
    [
        (FILES, "new.safetensors", {}, r"add top_k=\.\.\. and activation="),
        (FILES, "new.safetensors", RELU | {"activation": "swiglu"}, "w_in has shape"),
        (FILES, "new.safetensors", RELU | {"num_experts": 8}, "contradicts the checkpoint's 4"),
        (FILES, "new.safetensors", RELU | {"topk": 8}, "did you mean top_k"),
        (FILES, "new.pt", RELU, "use --to safetensors"),
        ("0-of-2.ckpt", "new.safetensors", RELU, "name every rank's file"),
        (FILES, "expected.safetensors", RELU, "--overwrite"),
        ("expected.safetensors", "expected.safetensors", {}, "never changed"),
    ],
)
def test_a_refusal_changes_nothing(tutel, source, target, options, message):
    before = contents(tutel)
    with pytest.raises(ValueError, match=message):
        convert_checkpoint(tutel / source, tutel / target, options=options)
    assert contents(tutel) == before


def test_a_corrupt_source_does_not_become_a_whole_target(tmp_path):
    torch.save({"weight": torch.full((99,), 7, dtype=torch.uint8)}, path := tmp_path / "model.pt")
    path.write_bytes(path.read_bytes().replace(b"\7" * 99, b"\7" * 98 + b"\6"))
    with pytest.raises(ValueError, match="corrupt"):
        convert_checkpoint(path, tmp_path / "model.safetensors")


def test_each_of_several_state_dicts_is_kept(tmp_path):
    torch.save({"body": {"w": torch.ones(2)}, "head": {"w": torch.ones(1)}}, tmp_path / "two.pt")
    convert_checkpoint(tmp_path / "two.pt", tmp_path / "two.safetensors")
    assert load_file(tmp_path / "two.safetensors").keys() == {"body.w", "head.w"}


def test_overwriting_spares_the_source_and_other_folders(tutel):
    for target in (tutel / "1-of-2.ckpt", tutel):
        with pytest.raises(ValueError, match="never changed"):
            convert_checkpoint(tutel / FILES, target, options=RELU, overwrite=True)
    (tutel / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="a folder of other things"):
        convert_checkpoint(FIXTURES / "megatron_format_1", tutel, "megatron", overwrite=True)
    target = tutel / "expected.safetensors"
    convert_checkpoint(tutel / FILES, target, options=RELU, overwrite=True)
    assert "moe.router.weight" in load_file(target)


@pytest.mark.parametrize(
    ("peer", "source", "file"),
    [
        ("tutel", FILES, "1-of-2.ckpt"),
        ("deepspeed", ".", "global_step0/layer_0_expert_2_mp_rank_00_model_states.pt"),
        ("fairseq_moe", "model.pt", "model-rank-1.pt"),
        ("../megatron_format_1", ".", "iter_0000003/__0_1.distcp"),
    ],
)
def test_a_truncated_or_missing_file_is_named(tmp_path, peer, source, file):
    folder = shutil.copytree(PEERS / peer, tmp_path / "copy")
    os.truncate(folder / file, 1000)
    with pytest.raises(ValueError, match=f"{file} is truncated"):
        inspect_checkpoint(folder / source)
    (folder / file).unlink()
    with pytest.raises(ValueError, match=f"{file} is missing|rest is missing"):
        inspect_checkpoint(folder / source)


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_opening_a_file_runs_none_of_its_code(tmp_path):
    call = Call(os.mkdir, (str(tmp_path / "made"),))
    torch.save({"model": {"weight": torch.ones(3)}, "args": call}, tmp_path / "model.pt")
    assert inspect_checkpoint(tmp_path / "model.pt").parameters == 3
    folder = shutil.copytree(FIXTURES / "megatron_format_1", tmp_path / "megatron")
    (folder / "iter_0000003/.metadata").write_bytes(pickle.dumps(call))
    with pytest.raises(ValueError, match="metadata is truncated or corrupt"):
        inspect_checkpoint(folder)
    assert not (tmp_path / "made").exists()


def test_views_and_parameters_keep_their_values(tmp_path):
    flat = torch.arange(60.0)
    state = {
        "strided": flat[5:53].view(4, 12)[:, ::3].T,
        "parameter": torch.nn.Parameter(flat.bfloat16()),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
    }
    torch.save(state, tmp_path / "model.pt")
    convert_checkpoint(tmp_path / "model.pt", tmp_path / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), state, atol=0, rtol=0)


def test_a_state_dict_with_other_entries_loses_no_tensor_unnamed(tmp_path):
    def converted(content):
        torch.save(content, tmp_path / "model.pt")
        convert_checkpoint(tmp_path / "model.pt", tmp_path / "model.safetensors", overwrite=True)
        return load_file(tmp_path / "model.safetensors").keys()

    weight, scale = torch.ones(2).to(torch.float8_e4m3fn), torch.ones(2)
    state = {"a.weight": weight, "a._extra_state": {"scale": scale}, "b._extra_state": None}
    with warnings.catch_warnings(action="error"):
        assert converted(state) == {"a.weight", "a._extra_state.scale"}
        assert converted({"w": weight, "step": 3}) == {"w"}
        beside = {"loss": torch.tensor(1.0), "scheduler": {"lr": torch.tensor(1.0), "epoch": 2}}
        assert converted({"model": {"w": weight}, "rng_state": scale} | beside) == {"w"}
    with pytest.warns(match=r"left out .*: head, model\.a\._extra_state$"):
        assert converted({"model": {"w": weight, "a._extra_state": "text"}, "head": scale}) == {"w"}
