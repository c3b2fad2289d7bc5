"""`moe-layers average` on plain PyTorch. The hosts' checkpoints are tested with their adapters."""

import copy
import dataclasses
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from moe_layers import (
    MoE,
    MoEConfig,
    Routing,
    SparseAttention,
    average_checkpoints,
    layouts,
    load_checkpoint,
    save_checkpoint,
)
from moe_layers.convert import LazyTensor, Weights
from moe_layers.convert.transforms.averaging import averaged
from support.commands import command, refusal
from support.oracle import assert_same_bits
from support.processes import FIXTURES

CONFIG = MoEConfig(8, 6, 4, routing=Routing(balancing_bias=True))


def model(seed=0, block=16, **options):
    parts = {
        "moe": MoE(dataclasses.replace(CONFIG, **options)),
        "attention": SparseAttention(layouts.BigBird(seed=seed, block=block), 2, block * 12),
        "norm": nn.BatchNorm1d(8),
    }
    parts["moe"].router.balancing.bias.normal_()
    return nn.ModuleDict(parts)


def saved(folder, *models):
    paths = [folder / f"{number}.pt" for number in range(len(models))]
    for one, path in zip(models, paths, strict=True):
        torch.save(one if isinstance(one, dict) else one.state_dict(), path)
    return paths


def test_weights_and_bias_are_averaged_and_the_rest_is_the_newests(tmp_path):
    models = [model(dropout=rate) for rate in (0.0, 0.15, 0.1)]
    for step, one in enumerate(models, 1):
        one.norm.num_batches_tracked += step
        save_checkpoint(tmp_path / "run", step, one)
    steps = sorted((tmp_path / "run").glob("step-*"), reverse=True)
    expected = copy.deepcopy(models[-1].state_dict())
    for key in [key for key in expected if expected[key].is_floating_point()]:
        expected[key] = torch.stack([m.state_dict()[key].double() for m in models]).mean(0).float()
    assert expected["norm.num_batches_tracked"] == 3

    assert "wrote" in command("average", *steps, "-o", tmp_path / "mean.safetensors")
    load_checkpoint(tmp_path / "mean.safetensors", loaded := model(dropout=0.1))
    assert_same_bits(loaded.state_dict(), expected)
    command("average", *saved(tmp_path, *models), "-o", tmp_path / "mean.pt")
    assert_same_bits(torch.load(tmp_path / "mean.pt"), expected)

    assert "--overwrite" in refusal("average", *steps, "-o", tmp_path / "mean.pt")
    assert "end it in .safetensors" in refusal("average", *steps, "-o", tmp_path / "mean")
    assert "name each" in refusal("average", tmp_path / "run", "-o", tmp_path / "one.pt")
    assert "never changed" in refusal("average", *steps, "-o", steps[1], "--overwrite")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: model(top_k=3), "in the MoE layer moe, top_k is 2 and 3"),
        (lambda: model(num_experts=5), "num_experts is 4 and 5"),
        (lambda: model(seed=1), "the attention layout attention.layout differs"),
        (lambda: model(block=32), "the attention layout attention.layout_version differs"),
        (lambda: model().state_dict() | {"more": torch.ones(2)}, "only one has more"),
        (
            lambda: model().state_dict() | {"norm.bias": torch.ones(2)},
            r"norm.bias .* \[8\] and \[2",
        ),
    ],
)
def test_another_model_is_refused_by_name(tmp_path, other, message):
    paths = saved(tmp_path, model(), other())
    with pytest.raises(ValueError, match=f"0.pt and .*1.pt are not the same model: .*{message}"):
        average_checkpoints(paths, tmp_path / "mean.pt")
    assert sorted(tmp_path.iterdir()) == paths


def test_two_hosts_and_quantized_weights_are_refused(tmp_path):
    hosts = [FIXTURES / "fairseq_format_1.pt", FIXTURES / "megatron_format_1"]
    with pytest.raises(ValueError, match="one is a fairseq model, and the other a megatron one"):
        average_checkpoints(hosts, tmp_path / "mean.safetensors")
    for dtype in (torch.int8, torch.float8_e4m3fn):
        paths = saved(tmp_path, *({"w": torch.full((2,), value).to(dtype)} for value in (1, 2)))
        with pytest.raises(ValueError, match=f"w differs, and values of {dtype} have no mean"):
            average_checkpoints(paths, tmp_path / "mean.pt")


def test_half_precision_neither_overflows_nor_rounds_on_the_way(tmp_path):
    states = [
        {"large": torch.full((2,), 60000.0).half(), "small": torch.full((2,), value).bfloat16()}
        for value in (256.0, 1.0, 1.0, 2.0)
    ]
    average_checkpoints(saved(tmp_path, *states), tmp_path / "mean.pt")
    expected = states[0] | {"small": torch.full((2,), 65.0).bfloat16()}
    assert_same_bits(torch.load(tmp_path / "mean.pt"), expected)


def test_one_checkpoints_tensor_is_in_memory_at_a_time():
    read = []

    def fetch(box):
        assert all(earlier() is None for earlier in read)
        read.append(weakref.ref(values := torch.full((4,), float(len(read)))))
        return values

    weights = Weights("pytorch", {"w": LazyTensor((4,), torch.float32, fetch)})
    mean = averaged([(Path(), weights)] * 5)
    assert read == []
    assert mean.tensors["w"].read().tolist() == [2.0] * 4
