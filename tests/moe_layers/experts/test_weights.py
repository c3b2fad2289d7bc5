"""Initial weights, and saving and loading them."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch

from moe_layers import Capacity, Init, Losses, MoE, MoEConfig, Routing, stamp
from support.oracle import assert_same_bits

CONFIG = MoEConfig(8, 6, 4, 2)


def test_public_shapes():
    shapes = {name: list(weight.shape) for name, weight in MoE(CONFIG).named_parameters()}
    assert shapes == {
        "router.weight": [4, 8],
        "experts.w_in": [4, 12, 8],
        "experts.w_out": [4, 8, 6],
    }
    assert MoE(dataclasses.replace(CONFIG, activation="relu")).experts.w_in.shape == (4, 6, 8)


def test_a_seed_gives_one_model_in_any_dtype_and_all_experts_differ():
    def build(**factory):
        torch.manual_seed(5)
        return MoE(CONFIG, **factory)

    first, half = build(), build(dtype=torch.bfloat16)
    assert torch.equal(half.experts.w_in, first.experts.w_in.bfloat16())
    assert len(first.experts.w_in.unique(dim=0)) == 4
    assert not torch.equal(MoE(CONFIG).experts.w_in, first.experts.w_in)
    late = build(device="meta").to_empty(device="cpu")
    torch.manual_seed(5)
    late.reset_parameters()
    assert_same_bits(late.state_dict(), first.state_dict())


def test_initialisers_see_one_expert_at_a_time():
    seen = []
    layer = MoE(CONFIG, init=lambda weight: seen.append(tuple(weight.fill_(2).shape)))
    assert seen == [(4, 8), *[(12, 8)] * 4, *[(8, 6)] * 4]
    assert all((weight == 2).all() for weight in layer.parameters())
    layer = MoE(CONFIG, init=Init(w_out=torch.nn.init.zeros_))
    assert layer.experts.w_in.any()
    assert not layer.experts.w_out.any()


def test_a_saved_layer_loads_and_copies():
    layer, x, file = MoE(CONFIG), torch.randn(5, 8), io.BytesIO()
    expected = layer(x).hidden
    torch.save(layer.state_dict(), file)
    file.seek(0)
    other = MoE(dataclasses.replace(CONFIG, backend="cpp"))
    other.load_state_dict(torch.load(file))
    assert torch.equal(other(x).hidden, expected)
    assert torch.equal(copy.deepcopy(layer)(x).hidden, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 3}, "top_k is 3 here and 2 in the checkpoint"),
        ({"activation": "geglu"}, "activation is 'geglu' here and 'swiglu'"),
        ({"num_experts": 8}, "num_experts is 8 here and 4"),
        ({"routing": Routing(renormalize=False)}, "routing.renormalize is False here and True"),
        ({"capacity": Capacity(2)}, "capacity.factor is 2.0 here and None"),
    ],
)
def test_another_function_is_refused_by_name_and_nothing_is_loaded(change, message):
    model = torch.nn.Sequential(MoE(dataclasses.replace(CONFIG, **change)))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=f"MoE layer 0: {message}"):
        model.load_state_dict(torch.nn.Sequential(MoE(CONFIG)).state_dict(), strict=False)
    assert_same_bits(model.state_dict(), before)


def test_changes_to_training_warn_and_others_can_be_allowed(monkeypatch):
    saved = MoE(CONFIG).state_dict()
    with pytest.warns(UserWarning, match=r"losses\.balance is 0\.5 here and 0\.01"):
        MoE(dataclasses.replace(CONFIG, losses=Losses(balance=0.5))).load_state_dict(saved)
    monkeypatch.setenv("MOE_LAYERS_ALLOW_CHANGES", "top_k")
    with pytest.warns(UserWarning, match="top_k is 3 here"):
        MoE(dataclasses.replace(CONFIG, top_k=3)).load_state_dict(saved)


def test_newer_and_damaged_stamps_are_refused(monkeypatch):
    layer = MoE(CONFIG)
    with monkeypatch.context() as patch:
        patch.setattr(stamp, "FORMAT_VERSION", 99)
        newer = layer.state_dict()
    with pytest.raises(ValueError, match=r"format 99.*upgrade moe-layers"):
        layer.load_state_dict(newer)
    with pytest.raises(ValueError, match="damaged"):
        layer.load_state_dict(newer | {"version_stamp": torch.zeros(5)})


def test_bare_cast_and_averaged_weights_load():
    layer, saved = MoE(CONFIG), MoE(CONFIG).state_dict()
    layer.load_state_dict({name: value.bfloat16() for name, value in saved.items()})
    layer.load_state_dict({name: value * 0.1 + value * 0.9 for name, value in saved.items()})
    layer.load_state_dict({name: saved[name] for name, _ in layer.named_parameters()})
    assert_same_bits(layer.state_dict(), saved)


def test_a_layer_on_the_meta_device_keeps_its_init_for_later():
    config, options = MoEConfig(8, 6, 4), {"init": lambda weight: weight.normal_(std=0.006)}
    late = copy.deepcopy(MoE(config, device="meta", **options)).to_empty(device="cpu")
    torch.manual_seed(1)
    late.reset_parameters()
    torch.manual_seed(1)
    expected = MoE(config, **options).state_dict()
    torch.testing.assert_close(pickle.loads(pickle.dumps(late)).state_dict(), expected)
