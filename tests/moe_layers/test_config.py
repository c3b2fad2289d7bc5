"""Bad configs and inputs name the field, the value and what is allowed."""

import numpy as np
import pytest
import torch

import moe_layers
from moe_layers import Capacity, Init, Losses, MoE, MoEConfig, Routing
from moe_layers.options import flatten, unflatten
from support.processes import run_python

GOOD = {"model_dim": 8, "hidden_dim": 4, "num_experts": 3}


@pytest.mark.parametrize(
    ("field", "value", "allowed"),
    [
        ("model_dim", 0, "at least 1"),
        ("model_dim", True, "whole number"),
        ("hidden_dim", 4.0, "whole number"),
        ("num_experts", "8", "whole number"),
        ("top_k", 0, "at least 1"),
        ("top_k", 4, "1 to num_experts (3)"),
        ("activation", "swish", "swiglu, geglu"),
        ("bias", 1, "true or false"),
        ("dropout", 1, "below 1"),
        ("dropout", float("nan"), "at least 0"),
        ("backend", "cuda", "auto, triton, cpp, torch"),
        ("capacity", 1.25, "Capacity(...) or None"),
        ("losses", None, "Losses(...)"),
    ],
)
def test_a_bad_field_is_named(field, value, allowed):
    with pytest.raises(ValueError) as error:
        MoEConfig(**GOOD | {field: value})
    assert f"{field}={value!r}" in str(error.value)
    assert allowed in str(error.value)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Capacity(factor=0), "factor=0 .* above 0"),
        (lambda: Losses(z=-1), "z=-1 .* at least 0"),
        (lambda: Losses(balance=float("inf")), "balance=inf"),
        (lambda: Routing(renormalize="no"), "renormalize='no' .* true or false"),
        (lambda: Init(w_in=0.02), "w_in=0.02 .* function"),
        (lambda: MoE(GOOD), "use a MoEConfig"),
        (lambda: MoE(MoEConfig(**GOOD), groups=2), "groups=2"),
        (lambda: MoE(MoEConfig(**GOOD), dtype=torch.int8), "dtype=torch.int8 .*float32"),
        (lambda: MoE(MoEConfig(**GOOD), init="xavier"), "init='xavier'"),
        (lambda: MoE(MoEConfig(**GOOD), init=torch.randn_like), "in place"),
    ],
)
def test_other_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        (torch.ones(2, 7), None, r"\[2, 7\].*model_dim=8"),
        (torch.ones(()), None, "model_dim=8"),
        ([1.0] * 8, None, "x is a list"),
        (torch.ones(2, 8).half(), None, "float16.*float32"),
        (torch.ones(2, 8).long(), None, "int64.*float32"),
        (torch.ones(2, 8, device="meta"), None, "on meta.*cpu"),
        (torch.ones(2, 8), torch.ones(2), "padding_mask is torch.float32.*torch.bool"),
        (torch.ones(2, 3, 8), torch.ones(3, 2).bool(), r"padding_mask .*\[3, 2\].*\[2, 3\]"),
    ],
)
def test_a_bad_input_is_named(x, mask, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MoE(MoEConfig(**GOOD))(x, mask)


def test_configs_survive_flattening_and_take_numpy_numbers():
    config = MoEConfig(np.int64(8), 4, 3, losses=Losses(z=np.float32(0.5)), capacity=Capacity(2))
    assert type(config.model_dim) is int
    assert flatten(config)["losses.z"] == 0.5
    assert unflatten(MoEConfig, flatten(config)) == config
    assert unflatten(MoEConfig, flatten(MoEConfig(**GOOD))) == MoEConfig(**GOOD)


def test_importing_loads_nothing_heavy():
    run_python(
        "import sys, moe_layers; moe_layers.MoEConfig(8, 8, 2); assert 'torch' not in sys.modules\n"
        "moe_layers.MoE; assert not {'triton', 'fairseq', 'megatron'} & set(sys.modules)"
    )
    assert all(getattr(moe_layers, name) for name in moe_layers.__all__)
