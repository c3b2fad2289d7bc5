"""The C++ back end uses its large buffers again, but never one that is still referred to."""

import pytest
import torch

from moe_layers import MoEConfig
from moe_layers.kernels.cpp_backend import memory
from support.oracle import assert_same_bits, layer_results, make_layer

LIKE, SIZE = torch.empty(0), 1 << 20


@pytest.fixture(autouse=True)
def nothing_idle():
    memory.release()


@pytest.mark.parametrize(
    "keep", [torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage, lambda t: t[5:]]
)
def test_memory_serves_again_only_when_nothing_refers_to_it(keep):
    first = memory.recycled(LIKE, SIZE)
    address, kept = first.data_ptr(), keep(first)
    del first
    second = memory.recycled(LIKE, SIZE)
    assert second.data_ptr() != address
    del kept
    assert memory.recycled(LIKE, SIZE - 9).data_ptr() == address


def test_idle_memory_is_bounded():
    for size in range(1, 60):
        memory.recycled(LIKE, size * SIZE)
        assert 0 < sum(map(len, memory._idle)) <= memory.MOST_IDLE_BYTES


def test_gradients_outlive_later_steps_and_owe_nothing_to_earlier_ones():
    layer = make_layer(MoEConfig(256, 256, 8, backend="cpp"))
    x, grad = torch.randn(2, 1100, 256)
    expected = layer_results(layer, x[:2], grad[:2])  # with idle experts
    kept = layer_results(layer, x, grad)
    copies = {name: value.clone() for name, value in kept.items()}
    layer_results(layer, x * torch.nan, grad)
    assert_same_bits(layer_results(layer, x[:2], grad[:2]), expected)
    assert_same_bits(kept, copies)


def test_autograd_takes_a_gradient_without_a_copy():
    layer = make_layer(MoEConfig(256, 256, 8, backend="cpp"))
    layer(torch.randn(9, 256)).hidden.sum().backward()
    assert not memory._idle
    layer.zero_grad()
    assert len(memory._idle) == 2
