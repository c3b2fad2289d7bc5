"""Every back end against the fp64 oracle."""

import dataclasses
import random

import pytest
import torch

from moe_layers import Losses, MoEConfig, Routing
from moe_layers.kernels import dropout
from support.backends import on_every_backend
from support.oracle import (
    FUNCTIONS,
    assert_close,
    layer_results,
    make_layer,
    per_expert,
    per_token,
    reference_results,
    relative_error,
)


def random_case(seed, backend):
    pick = random.Random(seed).choice
    experts = pick([2, 3, 5, 8])
    config = MoEConfig(
        model_dim=pick([3, 17, 64, 67, 130]),
        hidden_dim=pick([1, 5, 32, 33, 95]),
        num_experts=experts,
        top_k=pick([1, 2, experts]),
        activation=list(FUNCTIONS)[seed % len(FUNCTIONS)],
        bias=pick([False, True]),
        routing=Routing(bias=pick([False, True]), renormalize=pick([None, False])),
        losses=Losses(balance=0.1, z=pick([0, 0.01])),
        backend=backend,
    )
    torch.manual_seed(seed)
    return config, pick([1, 7, 65, 131])


def inputs(tokens, config, device, dtype=torch.float32):
    return torch.randn(2, tokens, config.model_dim).to(device, dtype).unbind()


@on_every_backend
@pytest.mark.parametrize("seed", range(18))
def test_fp32_matches_the_oracle(backend, device, seed):
    config, tokens = random_case(seed, backend)
    layer, (x, grad) = make_layer(config, device=device), inputs(tokens, config, device)
    assert_close(layer_results(layer, x, grad), reference_results(per_token, layer, x, grad))


@on_every_backend
@pytest.mark.parametrize(
    ("tokens", "width", "hidden", "experts", "k"),
    [
        (1300, 20, 24, 2, 2),
        (9, 1100, 20, 2, 1),
        (9, 20, 600, 2, 1),
        (5, 1, 1, 1, 1),
        (9, 8, 8, 70, 3),
    ],
)
def test_sizes_past_every_block_limit(backend, device, tokens, width, hidden, experts, k):
    config = MoEConfig(width, hidden, experts, k, bias=True, losses=Losses(z=0.1), backend=backend)
    layer, (x, grad) = make_layer(config, device=device), inputs(tokens, config, device)
    assert_close(layer_results(layer, x, grad), reference_results(per_expert, layer, x, grad))


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_half_error_is_at_most_twice_plain_pytorch(backend, device, dtype, activation):
    odd = len(activation) % 2
    config = MoEConfig(
        64 + 3 * odd, 96 - odd, 5, 2, activation=activation, bias=bool(odd), backend=backend
    )
    layer = make_layer(config, device=device, dtype=dtype)
    x, grad = inputs(200, config, device, dtype)
    exact = reference_results(per_expert, layer, x, grad)
    plain = reference_results(per_expert, layer, x, grad, dtype)
    found = layer_results(layer, x, grad)
    assert found.pop("aux_loss").item() == pytest.approx(exact["aux_loss"].item(), rel=1e-5)
    for name, value in found.items():
        assert value.dtype == dtype
        assert relative_error(value, exact[name]) <= 2 * relative_error(plain[name], exact[name]), (
            name
        )


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_computes_in_half_and_routes_in_fp32(backend, device, dtype):
    config = MoEConfig(40, 24, 4, 2, bias=True, backend=backend)
    layer, (x, grad) = make_layer(config, device=device), inputs(50, config, device)
    expected = layer_results(layer, x, grad)
    with torch.autocast(device, dtype=dtype):
        found = layer_results(layer, x, grad)
        assert layer(x.to(dtype)).hidden.dtype == dtype
    assert found["y"].dtype == dtype
    assert found["experts.w_in"].dtype == found["x"].dtype == torch.float32
    assert torch.equal(found["aux_loss"], expected["aux_loss"])
    assert_close(found, expected, 4 * torch.finfo(dtype).eps)


@on_every_backend
@pytest.mark.parametrize("activation", ["swiglu", "relu"])
def test_dropout_matches_the_oracle_given_its_mask(backend, device, activation):
    config = MoEConfig(20, 70, 3, 2, activation=activation, dropout=0.3, backend=backend)
    layer, (x, grad) = make_layer(config, device=device), inputs(40, config, device)
    torch.manual_seed(1)
    keys = dropout.draw_keys(torch.empty(40, 2, device=device)).cpu()
    keep = dropout.multipliers(keys[:, :, None], torch.arange(70), 0.3, torch.float64)
    torch.manual_seed(1)
    found = layer_results(layer, x, grad)
    assert_close(found, reference_results(per_token, layer, x, grad, keep=keep))
    assert_close(layer_results(layer.eval(), x, grad), reference_results(per_token, layer, x, grad))


def test_dropout_masks_have_the_rate_and_no_pattern():
    keys = dropout.draw_keys(torch.empty(4000, 1))
    keep = dropout.multipliers(keys, torch.arange(256), 0.3, torch.float64)
    assert keep.mean().item() == pytest.approx(1, abs=3e-3)
    assert ((keep == 0).double().mean(0) - 0.3).abs().max() < 0.035
    assert (torch.corrcoef(keep.T) - torch.eye(256)).abs().max() < 0.08


def test_fp64_runs_on_torch_and_passes_gradcheck():
    config = MoEConfig(5, 3, 3, 2, bias=True, losses=Losses(z=0.1))
    layer = make_layer(config, dtype=torch.float64)
    x, grad = inputs(6, config, "cpu", torch.float64)
    assert layer(x).stats.backend == "torch"
    assert_close(layer_results(layer, x, grad), reference_results(per_token, layer, x, grad), 1e-12)
    assert torch.autograd.gradcheck(lambda x: layer(x).hidden, x.clone().requires_grad_())


@on_every_backend
@pytest.mark.parametrize("frozen", ["experts.w_in", "experts.w_out", "experts.in_proj.bias", "x"])
def test_frozen_inputs_leave_the_other_gradients_alone(backend, device, frozen):
    config = MoEConfig(12, 10, 3, 2, bias=True, backend=backend)
    layer, (x, grad) = make_layer(config, device=device), inputs(9, config, device)
    expected = layer_results(layer, x, grad)
    tensors = {"x": x.clone().requires_grad_(), **dict(layer.named_parameters())}
    tensors[frozen].requires_grad_(False)
    out = layer(tensors["x"])
    ((out.hidden * grad).sum() + out.aux_loss).backward()
    assert tensors.pop(frozen).grad is None
    assert_close({k: v.grad for k, v in tensors.items()}, {k: expected[k] for k in tensors}, 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cpp_converts_every_half_value_as_torch_does(dtype):
    """One expert that multiplies by 1 and then by 3 must round exactly like torch."""
    config = MoEConfig(1, 1, 1, 1, activation="relu", backend="cpp")
    layer = make_layer(config, dtype=dtype)
    x = torch.arange(0x7FFF, dtype=torch.int16).view(dtype)
    x = x[x.isfinite()][:, None]
    with torch.no_grad():
        layer.router.weight.zero_()
        layer.experts.w_in.fill_(1)
        layer.experts.w_out.fill_(3)
        assert torch.equal(layer(x).hidden, (x.float() * 3).to(dtype))
        # And as weights, which the kernel itself widens.
        wide = make_layer(dataclasses.replace(config, model_dim=len(x)), dtype=dtype)
        wide.router.weight.zero_()
        wide.experts.w_in.zero_()[0, 0, 0] = 1
        wide.experts.w_out.copy_(-x)
        assert torch.equal(wide(torch.ones(1, len(x), dtype=dtype)).hidden, -x.T)
