"""The clamp, offset and sigmoid slope of a gated activation, as in gpt-oss and DeepSeek-V4."""

import copy
import dataclasses

import pytest
import torch
import transformers
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts, DeepseekV4MLP
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from moe_layers import GLU, ConfigError, MoE, MoEConfig, Shared, functional
from moe_layers.kernels.cpp_backend import matmuls
from support.backends import on_every_backend
from support.oracle import (
    activated,
    assert_close,
    layer_results,
    make_layer,
    per_expert,
    reference_results,
    relative_error,
)

# The projections have a spread of 1, so that these clamps cut about a third of them.
ALL_THREE = GLU(clamp=0.75, offset=1, sigmoid_slope=1.702)
CASES = {
    "all three": {"glu": ALL_THREE, "bias": True},
    "clamp": {"glu": GLU(clamp=1)},
    "slope": {"glu": GLU(sigmoid_slope=0.5)},
    "geglu": {"glu": GLU(clamp=1, offset=-0.5), "activation": "geglu"},
}


@on_every_backend
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_fp32_matches_the_oracle(backend, device, options):
    layer = make_layer(MoEConfig(19, 37, 3, backend=backend, **options), device=device)
    x, grad = torch.randn(2, 23, 19, device=device)
    assert_close(layer_results(layer, x, grad), reference_results(per_expert, layer, x, grad))


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_error_is_at_most_twice_plain_pytorch(backend, device, dtype):
    config = MoEConfig(32, 64, 2, glu=ALL_THREE, backend=backend)
    layer = make_layer(config, device=device, dtype=dtype)
    x, grad = torch.randn(2, 120, 32).to(device, dtype)
    exact, plain = (
        reference_results(per_expert, layer, x, grad, one) for one in (torch.float64, dtype)
    )
    for name, value in layer_results(layer, x, grad).items():
        bound = 2 * relative_error(plain[name], exact[name])
        assert name == "aux_loss" or relative_error(value, exact[name]) <= bound, name


def one_unit(pairs, backend):
    """An expert whose token is its own gate and linear half."""
    chosen, eye = pairs.new_zeros(len(pairs), 1, dtype=torch.long), torch.eye(2).to(pairs)
    return functional.experts(
        pairs, chosen, chosen + 1.0, eye[None], eye[None, :, :1], backend=backend, glu=ALL_THREE
    )[:, :1]


@on_every_backend
def test_the_gradient_is_torchs_at_the_clamp_and_zero_beyond_it(backend, device):
    limit = torch.tensor(ALL_THREE.clamp)
    near = torch.stack([limit.nextafter(limit - 1), limit, limit.nextafter(limit + 1), 40 * limit])
    pairs = torch.cartesian_prod(*[torch.cat([near, -near])] * 2).to(device).requires_grad_()
    found, expected = (
        torch.autograd.grad(y.sum(), pairs)[0]
        for y in (one_unit(pairs, backend), activated(pairs, "swiglu", ALL_THREE))
    )
    assert torch.equal(found == 0, expected == 0)
    torch.testing.assert_close(found, expected)


@on_every_backend
@pytest.mark.parametrize("half", [0, 1], ids=["gate", "linear"])
def test_the_clamp_does_not_hide_a_nan(backend, device, half):
    layer = make_layer(MoEConfig(4, 1, 1, 1, glu=ALL_THREE, backend=backend), device=device)
    layer.experts.w_in.data[0, half] = torch.nan
    assert layer(torch.randn(3, 4, device=device)).hidden.isnan().all()


def test_with_torchs_matmuls(monkeypatch):
    monkeypatch.setattr(matmuls, "left_to_torch", lambda work, among, trial: among)
    layer = make_layer(MoEConfig(19, 37, 3, backend="cpp", **CASES["all three"]))
    x, grad = torch.randn(2, 23, 19)
    assert_close(layer_results(layer, x, grad), reference_results(per_expert, layer, x, grad))


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
@torch.no_grad()
def test_decoding_in_one_call_with_a_shared_expert(options):
    layer = make_layer(MoEConfig(19, 37, 3, shared=Shared(hidden_dim=5), **options))
    expected = copy.deepcopy(layer).double()((x := torch.randn(9, 19)).double()).hidden
    layer.start = None  # the ordinary path
    assert relative_error(layer(x).hidden, expected) < 2e-6


def results(function, module, x, *rest):
    x, *rest = (one.clone().requires_grad_(one.is_floating_point()) for one in (x, *rest))
    inputs = {"x": x} | ({"scores": rest[1]} if rest else {}) | dict(module.named_parameters())
    y = function(x, *rest)
    return dict(
        zip(inputs, torch.autograd.grad(y.sin().sum(), [*inputs.values()]), strict=True), y=y
    )


def routed_tokens(module):
    """Large enough for the published clamps."""
    for weight in module.parameters():
        weight.data.normal_(std=0.1 if weight.shape[-1] != 14 and weight.shape[-2] != 14 else 3)
    scores, chosen = torch.randn(21, 3).softmax(1).topk(2)
    return torch.randn(21, 10), chosen, scores


@on_every_backend
def test_gpt_oss_in_transformers(backend, device):
    sizes = {"hidden_size": 10, "intermediate_size": 7, "num_local_experts": 3}
    theirs = GptOssExperts(transformers.GptOssConfig(**sizes, experts_implementation="eager"))
    inputs = [one.to(device) for one in routed_tokens(theirs.to(device))]

    def gate_first(interleaved):
        return torch.cat([interleaved[..., ::2], interleaved[..., 1::2]], -1)

    def ours(*inputs):
        return functional.experts(
            *inputs, gate_first(theirs.gate_up_proj).mT, theirs.down_proj.mT,
            gate_first(theirs.gate_up_proj_bias), theirs.down_proj_bias, backend=backend,
            glu=GLU(clamp=7, offset=1, sigmoid_slope=1.702),
        )  # fmt: skip

    assert_close(results(ours, theirs, *inputs), results(theirs, theirs, *inputs))


@on_every_backend
def test_deepseek_v4_in_transformers(backend, device):
    sizes = {"hidden_size": 10, "moe_intermediate_size": 7, "n_routed_experts": 3}
    settings = transformers.DeepseekV4Config(**sizes, experts_implementation="eager")
    routed, shared = DeepseekV4Experts(settings).to(device), DeepseekV4MLP(settings).to(device)
    x, chosen, scores = (one.to(device) for one in routed_tokens(routed))
    glu = GLU(clamp=settings.swiglu_limit)

    def ours(*inputs):
        weights = routed.gate_up_proj, routed.down_proj
        return functional.experts(*inputs, *weights, backend=backend, glu=glu)

    inputs = x, chosen, scores
    assert_close(results(ours, routed, *inputs), results(routed, routed, *inputs))

    config = MoEConfig(10, 7, 3, glu=glu, shared=Shared(hidden_dim=7), backend=backend)
    layer = MoE(config, device=device)
    layer.experts.w_out.data.zero_()
    layer.shared.expert.w_in.data[0] = torch.cat([shared.gate_proj.weight, shared.up_proj.weight])
    layer.shared.expert.w_out.data[0] = shared.down_proj.weight
    assert relative_error(layer(20 * x).hidden, shared(20 * x)) < 2e-5


@pytest.mark.parametrize(
    ("activation", "options", "message"),
    [
        ("gelu", {"clamp": 7}, "glu.clamp=7.0 .* gelu has no gate"),
        ("relu", {"offset": 1}, "glu.offset=1.0 .* relu has no gate"),
        ("geglu", {"sigmoid_slope": 1.702}, "glu.sigmoid_slope=1.702 .* use the activation swiglu"),
        ("swiglu", {"clamp": 0}, "GLU.clamp=0 .* above 0"),
    ],
)
def test_what_an_activation_cannot_have_is_refused(activation, options, message):
    with pytest.raises(ConfigError, match=message):
        MoEConfig(4, 4, 2, activation=activation, glu=GLU(**options))
    with pytest.raises(ConfigError, match=message):
        functional.experts(*[None] * 5, activation=activation, glu=GLU(**options))


def test_weights_do_not_load_under_another_activation():
    plain = MoEConfig(4, 4, 2)
    with pytest.raises(ConfigError, match=r"glu\.clamp is 0\.75 here and None in the checkpoint"):
        MoE(dataclasses.replace(plain, glu=ALL_THREE)).load_state_dict(MoE(plain).state_dict())
