"""Latent MoE against plain fp64 torch."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from moe_layers import ConfigError, Latent, MoE, MoEConfig, Routing, Shared, stamp, upcycle
from support.backends import on_every_backend
from support.oracle import FUNCTIONS, assert_close, layer_results, make_layer, reference_results

CONFIG = MoEConfig(20, 14, 5, bias=True, shared=Shared(hidden_dim=6), latent=Latent(dim=9))


def plainly(config, weights, x):
    def linear(x, name):
        return F.linear(x, weights[f"latent.{name}.weight"], weights.get(f"latent.{name}.bias"))

    def expert(x, name, at):
        def project(x, way):
            bias = weights[f"{name}.{way}_proj.bias"][at] if config.bias else None
            return F.linear(x, weights[f"{name}.w_{way}"][at], bias)

        return project(FUNCTIONS[config.activation](project(x, "in")), "out")

    probs = (x @ weights["router.weight"].T).softmax(1)
    scores, chosen = probs.topk(config.top_k)
    scores, narrow, sums = scores / scores.sum(1, keepdim=True), linear(x, "down"), []
    for token, own_scores, own in zip(narrow, scores, chosen, strict=True):
        on_input = config.routing.weigh == "input"
        parts = [
            expert(token * score, "experts", at)
            if on_input
            else score * expert(token, "experts", at)
            for score, at in zip(own_scores, own, strict=True)
        ]
        sums.append(sum(parts))
    y, latent = torch.stack(sums), config.latent
    if latent.norm != "none":
        y = y - y.mean(1, keepdim=True) * (latent.norm == "layer")
        y = y / (y.square().mean(1, keepdim=True) + latent.norm_eps).sqrt()
        y = y * (weights["latent.norm.weight"] + latent.norm_zero_centered)
        y = y + weights.get("latent.norm.bias", 0)
    share = chosen.flatten().bincount(minlength=config.num_experts) / chosen.numel()
    balance = config.losses.balance * config.num_experts * (share * probs.mean(0)).sum()
    return linear(y, "up") + expert(x, "shared.expert", 0), balance


def check(config, device="cpu"):
    layer = make_layer(config, device=device)
    for weight in layer.latent.norm.parameters() if layer.latent.norm else ():
        weight.data.normal_()
    x, grad = torch.randn(2, 11, config.model_dim, device=device)
    expected = reference_results(plainly, layer, x, grad)
    assert_close(layer_results(layer, x, grad), expected)
    with torch.no_grad():  # so few tokens would take the decoding kernel, which has no projections
        assert_close({"y": layer.eval()(x).hidden}, {"y": expected["y"]})


@on_every_backend
def test_it_matches_fp64(backend, device):
    check(dataclasses.replace(CONFIG, backend=backend), device)


@pytest.mark.parametrize(
    "changes",
    [
        {"latent": Latent(dim=9, norm="rms", norm_eps=0.1), "bias": False},
        {"latent": Latent(dim=9, norm="layer", norm_zero_centered=True)},
        {"routing": Routing(weigh="input")},
    ],
)
def test_so_do_its_norms_and_weights_on_the_input(changes):
    check(dataclasses.replace(CONFIG, **changes))


def test_padding_reaches_nothing():
    layer = make_layer(dataclasses.replace(CONFIG, latent=Latent(dim=9, norm="layer")))
    (x, grad), padding = torch.randn(2, 11, 20), torch.arange(11) % 3 == 0
    found = layer_results(layer, x.masked_fill(padding[:, None], torch.nan), grad, padding)
    assert not found["y"][padding].any() and not found["x"][padding].any()
    found |= {name: found[name][~padding] for name in ("x", "y")}
    assert_close(found, layer_results(layer, x[~padding], grad[~padding]))


@pytest.mark.parametrize("zero_centered", [False, True])
def test_a_new_norm_multiplies_by_one(zero_centered):
    latent = Latent(dim=9, norm="layer", norm_zero_centered=zero_centered)
    norm, x = MoE(dataclasses.replace(CONFIG, latent=latent)).latent.norm, torch.randn(3, 9)
    torch.testing.assert_close(norm(x), F.layer_norm(x, [9]))


def test_the_stamp_carries_it():
    assert stamp.config_of(MoE(CONFIG).version_stamp).latent == CONFIG.latent


def test_what_needs_or_lacks_the_projections_is_refused():
    with pytest.raises(ConfigError, match=r"latent\.norm='rms' .* set latent\.dim"):
        MoEConfig(8, 8, 2, latent=Latent(norm="rms"))
    layer = MoE(MoEConfig(8, 4, 2, latent=Latent(dim=2)))
    with pytest.raises(ConfigError, match=r"latent\.dim=2 cannot be upcycled"):
        upcycle(layer, torch.ones(8, 8), torch.ones(8, 4))
