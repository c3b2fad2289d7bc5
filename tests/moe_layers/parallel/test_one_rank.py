"""The all-to-all's own code on a group of one rank: all of NCCL that one GPU can run."""

import datetime

import pytest
import torch
import torch.distributed as dist

from moe_layers import Exchange, Groups, MoEConfig
from moe_layers.parallel.dispatch import AllToAll
from support.oracle import assert_close, layer_results, make_layer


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
