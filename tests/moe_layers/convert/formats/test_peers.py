"""Converting what Tutel and DeepSpeed saved."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from moe_layers import (
    MoE,
    SparseAttention,
    convert_checkpoint,
    inspect_checkpoint,
    layouts,
    load_checkpoint,
)
from moe_recipes.cli import main
from support.oracle import relative_error
from support.processes import FIXTURES

PEERS = FIXTURES / "peers"
FILES = "{rank}-of-{size}.ckpt"
RELU = {"top_k": 2, "activation": "relu"}


def error_of(merged, peer, **modules):
    """Builds the layer from what the file says of it."""
    model = torch.nn.ModuleDict({"first": torch.nn.Linear(6, 6)} | modules)
    model["moe"] = MoE(inspect_checkpoint(merged).layers["moe"])
    load_checkpoint(merged, model)
    expected = load_file(PEERS / peer / "expected.safetensors")
    return relative_error(model["moe"](model["first"](expected["x"])).hidden, expected["y"])


@pytest.mark.parametrize(
    ("peer", "options"),
    [
        ("tutel", RELU),
        ("tutel_0_1", RELU),
        ("tutel_0_1_later", RELU),
        ("tutel_cosine", RELU),
        ("tutel_gated", {"top_k": 2, "activation": "swiglu"}),
        # Tutel rounds the places up to a multiple of the ranks that share an expert.
        ("tutel_split", {"top_k": 1, "activation": "relu", "capacity.minimum": 10}),
        ("tutel_gated_split", {"top_k": 1, "activation": "swiglu", "capacity.minimum": 10}),
    ],
)
def test_tutel(tmp_path, peer, options):
    convert_checkpoint(PEERS / peer / FILES, tmp_path / "model.safetensors", options=options)
    assert error_of(tmp_path / "model.safetensors", peer) < 1e-5


def test_deepspeed_with_its_master_layout(tmp_path, capsys):
    target, options = tmp_path / "model.safetensors", "top_k=2 activation=gelu"
    command = f"convert {PEERS}/deepspeed {target} {options} moe.noise.second_expert=best"
    assert main(command.split()) == 0
    attention = SparseAttention(layouts.BigBird(different_layout_per_head=True), 2, 128)
    assert error_of(target, "deepspeed", attention=attention) < 1e-5
    assert torch.equal(
        attention.layout, load_file(PEERS / "deepspeed/expected.safetensors")["layout"]
    )
    assert main(["inspect", str(target)]) == 0
    assert "shared.gate=residual" in capsys.readouterr().out


@pytest.fixture
def tutel(tmp_path):
    return shutil.copytree(PEERS / "tutel_0_1_later", tmp_path / "tutel")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda s: s.pop("moe.experts.batched_fc2_w"),
            "lacks the tensor moe.experts.batched_fc2_w",
        ),
        (lambda s: s.update({"moe.experts.scale": torch.ones(2)}), "holds moe.experts.scale"),
        (lambda s: s.update({"moe.experts.batched_fc1_w": torch.ones(2, 3, 6)}), "has shape"),
    ],
)
def test_a_tensor_that_is_missing_left_over_or_misshapen_is_named(tutel, change, message):
    change(state := torch.load(tutel / "1-of-2.ckpt"))
    torch.save(state, tutel / "1-of-2.ckpt")
    with pytest.raises(ValueError, match=message):
        convert_checkpoint(tutel / FILES, tutel.parent / "model.safetensors", options=RELU)
    assert [path.name for path in tutel.parent.iterdir()] == ["tutel"]


def test_flat_tensors_of_too_few_ranks_are_refused(tmp_path):
    options = {"top_k": 2, "activation": "swiglu"}
    shutil.copy(first := PEERS / "tutel_gated/0-of-2.ckpt", renamed := tmp_path / "rank0.ckpt")
    for source, more, message in (
        (first, {}, "1 of 2 files"),
        (renamed, {}, "add hidden_dim"),
        (renamed, {"hidden_dim": 4}, "contradicts"),
    ):
        with pytest.raises(ValueError, match=message):
            convert_checkpoint(source, tmp_path / "model.safetensors", options=options | more)
