"""The all-to-all's own code on a group of one rank: all of NCCL that one GPU can run."""

import datetime
import gc
import re
import weakref

import pytest
import torch
import torch.distributed as dist

from moe_layers import Exchange, Groups, MoEConfig, Shared
from moe_layers.parallel.dispatch import AllToAll, Traffic, path
from moe_layers.parallel.dispatch.counts import Counts
from support.oracle import assert_close, assert_same_bits, layer_results, make_layer


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="module")
def device(request):
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(variable, "lo")
        if dist.is_initialized():  # by a host's test in this process
            dist.destroy_process_group()
        backend, timeout = "nccl" if request.param == "cuda" else "gloo", datetime.timedelta(0, 60)
        dist.init_process_group(backend, None, timeout, 1, 0, dist.HashStore())
        yield request.param
        dist.destroy_process_group()


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("tokens", [200, 2, 0])
def test_it_equals_the_layer_without_an_exchange(device, tokens, chunks, monkeypatch):
    config, groups = MoEConfig(64, 64, 8, exchange=Exchange(chunks=chunks)), Groups.create()
    dtype, tolerance = (torch.bfloat16, 2**-7) if device == "cuda" else (torch.float32, 2e-5)
    layer = make_layer(config, groups, device=device, dtype=dtype)
    x, grad = torch.randn(2, tokens, 64).to(device, dtype)
    padding = torch.arange(tokens, device=device) % 7 == 1
    expected = layer_results(layer, x, grad, padding)

    sent, real = [], dist.all_to_all_single
    monkeypatch.setattr(dist, "all_to_all_single", lambda *a, **k: sent.append(1) or real(*a, **k))
    layer.dispatcher = AllToAll(config, groups)
    assert_close(layer_results(layer, x, grad, padding), expected, tolerance)
    assert len(sent) == 6 * chunks, "tokens, labels and outputs; and their gradients"
    assert layer(x).stats.exchange_seconds > 0


@pytest.fixture
def layer(device):
    config = MoEConfig(64, 64, 8, shared=Shared(hidden_dim=16), exchange=Exchange(chunks=2))
    groups = Groups.create()
    return make_layer(config, groups, device=device, dispatcher=AllToAll(config, groups))


def test_tokens_are_copied_before_the_host_waits_and_nothing_is_sorted(device, layer, monkeypatch):
    x = torch.randn(30, 64, device=device, requires_grad=True)
    layer(x)  # the self-checks
    events, spread, read = [], path.spread, Counts.of_chunk
    monkeypatch.setattr(path, "spread", lambda *a: events.append("copy") or spread(*a))
    monkeypatch.setattr(Counts, "of_chunk", lambda *a: events.append("wait") or read(*a))
    route = layer.router(x, None)
    scores = route.scores.detach().requires_grad_()  # the router's backward is not under test
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for chunk in layer.dispatcher.prepare(x, route.experts, scores, Traffic(x.device)):
            chunk.start_dispatch()
            chunk.start_combine(chunk.finish_dispatch().x)
            torch.autograd.grad(chunk.finish_combine().sum(), x, retain_graph=True)
    assert events[:3] == ["copy", "copy", "wait"]
    names = {event.name for event in profile.events()}
    assert "aten::cumsum" in names
    assert not [name for name in names if re.search("sort|embedding|index_add", name)]


def test_it_runs_compiled_in_inference_mode_and_backward_twice(device, layer):
    x = torch.randn(30, 64, device=device, requires_grad=True)
    hidden = layer(x).hidden
    with torch.inference_mode():
        inferred = layer(x).hidden
    compiled = torch.compile(layer, backend="eager")(x).hidden
    first, second, third = (
        {"x": torch.autograd.grad(one.sum(), x, retain_graph=True)[0]}
        for one in (hidden, hidden, compiled)
    )
    assert_same_bits(first, second)
    assert_close(third | {"y": compiled, "z": inferred}, first | {"y": hidden, "z": hidden})


def test_a_call_leaves_nothing_for_the_garbage_collector(device, layer):
    layer(x := torch.randn(30, 64, device=device, requires_grad=True))
    gc.disable()
    try:
        layer(tokens := 2 * x)
        alive = weakref.ref(tokens)
        del tokens
        assert alive() is None
    finally:
        gc.enable()
