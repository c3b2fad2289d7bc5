"""Models by their Hugging Face name, from a cache that the test fills. Nothing is downloaded."""

import pytest
from huggingface_hub import constants

from moe_layers import ConfigError, convert_checkpoint, inspect_checkpoint, upcycle_checkpoint
from support.commands import command
from support.pretrained import save_model

NAME, COMMIT = "someone/tiny", "a" * 40


@pytest.fixture(autouse=True)
def snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (refs := tmp_path / "hub/models--someone--tiny/refs").mkdir(parents=True)
    (refs / "main").write_text(COMMIT)
    return save_model(refs.with_name("snapshots") / COMMIT, "qwen2")


def test_convert_and_upcycle_take_a_name(snapshot):
    assert convert_checkpoint(NAME, "by name") == convert_checkpoint(snapshot, "by folder")
    upcycle_checkpoint(NAME, "moe", {"num_experts": 4})
    assert [layer.num_experts for layer in inspect_checkpoint("moe").layers.values()] == [4, 4]


def test_a_recipe_takes_its_keys_from_a_name_without_the_weights(snapshot):
    (snapshot / "model.safetensors").unlink()
    resolved = command("recipes", "megatron_upcycle", f"train.init_from={NAME}")
    assert {"  dim: 16", "  hidden_dim: 12", "- --add-qkv-bias"} <= {*resolved.splitlines()}


def test_a_wrong_name_and_a_wrong_path_are_told_apart(tmp_path):
    with pytest.raises(ConfigError, match="the Hugging Face Hub does not give it"):
        convert_checkpoint("someone/other", "out")
    (tmp_path / "someone").mkdir()
    with pytest.raises(ConfigError, match="does not exist: give a run's"):
        convert_checkpoint(NAME, "out")
