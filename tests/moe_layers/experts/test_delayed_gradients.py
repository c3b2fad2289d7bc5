"""The experts' weight gradients, computed after the backward pass."""

import pytest
import torch

from moe_layers import MoEConfig
from support.accumulators import adding_into_buffers
from support.backends import on_every_backend
from support.oracle import assert_close, make_layer, per_token, reference_results


@on_every_backend
@pytest.mark.parametrize("hosted", [False, True])
def test_two_calls_get_their_gradients_from_the_jobs_alone(backend, device, hosted):
    layer = make_layer(MoEConfig(20, 14, 5, bias=True, backend=backend), device=device)
    buffers = adding_into_buffers(layer, torch.float32) if hosted else {}
    matrices, jobs, arrivals, expected = (layer.experts.w_in, layer.experts.w_out), [], [], {}
    for weight in matrices:
        weight.register_post_accumulate_grad_hook(arrivals.append)
    for x, grad in torch.randn(2, 2, 11, 20, device=device):
        for name, one in reference_results(per_token, layer, x, grad).items():
            expected[name] = expected.get(name, 0) + one
        with layer.experts.delaying_gradients(jobs):
            out = layer(x)
        ((out.hidden * grad).sum() + out.aux_loss).backward()
    assert not arrivals and not any(buffer.any() for buffer in buffers.values())
    assert layer.experts.b_in.grad.any()
    with torch.autocast(device):  # whatever the mode in which a host runs them
        for job in jobs:
            job()
    assert len(arrivals) == 4
    found = {name: weight.grad for name, weight in layer.named_parameters()} | buffers
    assert_close(found, {name: expected[name] for name in found})
    layer(x).hidden.sum().backward()  # outside the context, nothing is delayed
    assert len(arrivals) == 6
