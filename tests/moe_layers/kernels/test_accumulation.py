"""The kernels add the weights' gradients straight into a buffer."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_layers import MoEConfig
from moe_layers.experts.module import SharedGradients
from support.accumulators import adding_into_buffers
from support.backends import on_every_backend
from support.oracle import assert_close, layer_results, make_layer, per_expert, reference_results

FLOAT, HALF, BFLOAT = torch.float32, torch.float16, torch.bfloat16


@on_every_backend
@pytest.mark.parametrize(
    ("dtype", "into", "offset"),
    [(FLOAT, FLOAT, 0), (BFLOAT, FLOAT, 0), (BFLOAT, BFLOAT, 0), (HALF, FLOAT, 1), (HALF, HALF, 1)],
    ids=str,
)
def test_microbatches_add_up_in_a_hosts_buffer(backend, device, dtype, into, offset):
    layer = make_layer(MoEConfig(48, 18, 3, backend=backend), device=device, dtype=dtype)
    buffers = adding_into_buffers(layer, into, start=0.25, offset=offset)
    expected = dict.fromkeys(buffers, 0.25)
    for tokens in (40, 1, 0):  # one token leaves an expert idle
        x, grad = torch.randn(2, tokens, 48).to(device, dtype)
        found = layer_results(layer, x, grad)
        assert not any(found[name].any() for name in buffers)
        if tokens:
            exact = reference_results(per_expert, layer, x, grad)
            expected = {name: total + exact[name] for name, total in expected.items()}
    assert_close(buffers, expected, max(2 * torch.finfo(dtype).eps, 2e-5))


@pytest.mark.parametrize("backend", ["cpp", "triton"])
def test_an_fp32_buffer_keeps_what_bf16_would_round_away(backend):
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    layer = make_layer(MoEConfig(16, 16, 2, backend=backend), device=device, dtype=BFLOAT)
    buffers = adding_into_buffers(layer, FLOAT)
    layer_results(layer, *torch.randn(2, 9, 16).to(device, BFLOAT))
    assert all((buffer != buffer.bfloat16()).float().mean() > 0.9 for buffer in buffers.values())


def in_chunks(layer, x, call=lambda run, x: run(x), shared=True):
    route, shared = layer.router(x.detach()), SharedGradients() if shared else None
    parts = zip(x.chunk(3), route.experts.chunk(3), route.scores.detach().chunk(3), strict=True)
    return torch.cat(
        [
            call(lambda x, rest=rest: layer.experts(x, *rest, dtype=x.dtype, shared=shared), part)
            for part, *rest in parts
        ]
    )


def gradients(layer, y):
    layer.zero_grad()
    y.square().sum().backward()
    return {name: weight.grad for name, weight in layer.experts.named_parameters()}


@on_every_backend
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_chunks_share_one_gradient(backend, device, reentrant):
    layer = make_layer(MoEConfig(19, 13, 4, bias=True, backend=backend), device=device)
    x = torch.randn(30, 19, device=device, requires_grad=True)
    expected = gradients(layer, layer(x).hidden)
    calls = [] if reentrant is None else [lambda *both: checkpoint(*both, use_reentrant=reentrant)]
    assert_close(gradients(layer, in_chunks(layer, x, *calls)), expected)


@pytest.mark.parametrize(("shared", "additions"), [(True, 0), (False, 2)])
def test_autograd_adds_up_no_gradients_of_chunks(shared, additions):
    layer = make_layer(MoEConfig(19, 13, 4, backend="cpp"))
    y = in_chunks(layer, torch.randn(30, 19), shared=shared)
    with torch.profiler.profile(record_shapes=True) as profile:
        gradients(layer, y)
    shape = [*layer.experts.w_in.shape]
    adds = [one for one in profile.events() if "::add" in one.name and shape in one.input_shapes]
    assert len(adds) == additions


def test_a_pass_for_the_input_alone_leaves_nothing_in_the_next():
    layer, x = make_layer(MoEConfig(19, 13, 4)), torch.randn(30, 19, requires_grad=True)
    expected, y = gradients(layer, layer(x).hidden), in_chunks(layer, x)
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    assert_close(gradients(layer, y), expected)


def test_a_frozen_weight_leaves_its_buffer_alone():
    layer = make_layer(MoEConfig(19, 13, 4))
    buffers = adding_into_buffers(layer, FLOAT)
    layer.experts.w_in.requires_grad_(False)
    layer(torch.randn(30, 19)).hidden.sum().backward()
    assert [bool(buffer.any()) for buffer in buffers.values()] == [False, True]
