"""The C++ back end uses its large buffers again, but never one that is still referred to."""

import sys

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


def test_what_is_kept_is_bounded():
    first = memory.recycled(LIKE, SIZE)
    for size in range(2, 60, 3):
        memory.recycled(LIKE, size * SIZE)
    assert 0 < sum(map(len, memory._leases)) <= memory.MOST_KEPT_BYTES + 4 * 60 * SIZE
    memory.release()
    assert first.fill_(1).sum() == SIZE, "a forgotten block lasts while it is used"


def test_gradients_of_any_size_serve_the_next_step():
    def step():
        gradients = [memory.recycled(LIKE, size * SIZE) for size in (100, 50, 100, 50)]
        return {gradient.data_ptr() for gradient in gradients}, {*memory._leases}

    assert step() == step()


def test_freeing_runs_no_python_code_that_could_swallow_an_interrupt():
    tensor, events = memory.recycled(LIKE, SIZE), []
    sys.setprofile(lambda _, event, __: events.append(event))
    del tensor
    sys.setprofile(None)
    assert "call" not in events


def test_freed_weights_are_refused():
    layer = make_layer(MoEConfig(8, 8, 4, backend="cpp"))
    loss = layer(torch.randn(9, 8)).hidden.sum()
    layer.experts.w_out.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage freed"):
        loss.backward()


def test_a_hook_on_the_output_survives_a_sum_in_place():
    x, seen = torch.randn(3, 3, 8), []
    y = make_layer(MoEConfig(8, 8, 4))(x).hidden
    y.register_hook(seen.append)
    y.add_(x).sum().backward()
    assert len(seen) == 1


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
    assert [lease() is None for lease in memory._leases.values()] == [False] * 2
    layer.zero_grad()
    assert [lease() is None for lease in memory._leases.values()] == [True] * 2
