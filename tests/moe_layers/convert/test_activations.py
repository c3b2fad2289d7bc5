"""A conversion carries a clamp, an offset and a sigmoid slope, or refuses them by name."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import save_file

from moe_layers import GLU, ConfigError, MoEConfig, Routing, convert_checkpoint, upcycle_checkpoint
from moe_layers.checkpoint.weights import Weights, stamped
from moe_layers.convert.finding import find
from moe_layers.convert.formats.transformers.config import to_megatron
from moe_layers.convert.formats.transformers.matching import complete_settings

GPT_OSS = {"quick_geglu": True, "activation_func_clamp_value": 7.0, "glu_linear_offset": 1.0}


def upcycle(folder, settings, **options):
    shapes = {1: (16, 4), 2: (4, 8)}
    dense = {f"decoder.layers.0.mlp.linear_fc{n}.weight": torch.ones(shapes[n]) for n in shapes}
    settings = {"num_layers": 1, "add_bias_linear": False} | settings
    facts = {"format": 1, "host": "megatron", "step": 0, "settings": settings}
    save_file(dense, source := folder / "dense.safetensors", {"moe_layers": json.dumps(facts)})
    upcycle_checkpoint(source, target := folder / "moe.safetensors", {"num_experts": 4} | options)
    return target


def test_upcycled_experts_keep_the_dense_activation(tmp_path):
    flags = " ".join(convert_checkpoint(upcycle(tmp_path, GPT_OSS), tmp_path / "megatron"))
    format, path = find(tmp_path / "megatron")
    (config,) = format.read(path).layers.values()
    assert config.glu == GLU(clamp=7, offset=1, sigmoid_slope=1.702)
    assert "--glu-linear-offset 1.0 --activation-func-clamp-value 7.0 " in flags
    assert "--quick-geglu" in flags
    assert "--moe-glu" not in flags


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (GPT_OSS, {"glu.clamp": 3}, r"glu\.clamp=3\.0 contradicts"),
        ({"glu_linear_offset": 1.0}, {}, r"glu_linear_offset=1\.0 cannot be converted"),
        ({"swiglu": True, "activation_func_tanh_clamp_scale": 4.0}, {}, "tanh_clamp_scale=4"),
    ],
)
def test_upcycling_refuses_another_function(tmp_path, settings, options, message):
    with pytest.raises(ConfigError, match=message):
        upcycle(tmp_path, settings, **options)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"glu": GLU(clamp=7)}, "glu.clamp"),
        ({"glu": GLU(offset=1)}, "glu.offset"),
        ({"glu": GLU(sigmoid_slope=1.702)}, "glu.sigmoid_slope"),
        ({"routing": Routing(random_logits=True)}, "routing.random_logits"),
    ],
)
def test_mixtral_cannot_hold_them(options, name):
    settings, _ = to_megatron({"model_type": "mixtral"})
    tensors = stamped("decoder.layers.0.mlp.", dataclasses.replace(MoEConfig(4, 4, 8), **options))
    with pytest.raises(ConfigError, match=f"{name}=.* cannot be converted"):
        complete_settings(Weights("megatron", tensors, settings))
