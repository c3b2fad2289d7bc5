"""A derivative that the kernels do not have is refused, and never taken for zero."""

import pytest
import torch
from torch.autograd import forward_ad

from moe_layers import MoE, MoEConfig, SparseAttention, functional, layouts
from moe_layers.kernels.ops.accumulation import Accumulator

LAYER = MoE(MoEConfig(8, 4, 4)).requires_grad_(False)
ATTENTION = SparseAttention(layouts.Dense(), 1, 16)


def through_layer(x):
    return LAYER(x).hidden


def through_a_weight(x):
    return torch.func.functional_call(LAYER, {"router.weight": x[:4]}, torch.ones(3, 8)).hidden


def through_functional(x, accumulating=False):
    w_in, w_out = torch.ones(2, 8, 8, requires_grad=True), torch.ones(2, 8, 4)
    into = Accumulator(w_in) if accumulating else None
    choices = torch.zeros(16, 1, dtype=torch.long), torch.ones(16, 1)
    w_in = into.attach() if into else w_in
    return functional.experts(x, *choices, w_in, w_out, accumulators=(into, None))


def through_attention(x):
    x = x[None, None]
    return ATTENTION(x, x, x)


def forward_mode(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, x))


def twice(function, x):
    (slope,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)
    torch.autograd.grad((slope + x).square().sum(), x)


WAYS = {
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,)),
    "vmap": lambda function, x: torch.func.vmap(function)(x[None]),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "forward-mode": forward_mode,
    "second derivatives": twice,
}
FUNCTIONS = [through_layer, through_a_weight, through_functional, through_attention]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_is_refused_by_name(function, way):
    with pytest.raises(NotImplementedError, match=f"moe-layers does not support .*{way}"):
        WAYS[way](function, torch.randn(16, 8))


def test_so_is_a_second_derivative_beside_an_accumulator():
    with pytest.raises(NotImplementedError, match="second derivatives"):
        twice(lambda x: through_functional(x, accumulating=True), torch.randn(16, 8))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_first_derivative_is_the_same_with_create_graph_and_beside_dual_tensors(function):
    x = torch.randn(16, 8, requires_grad=True)
    (expected,) = torch.autograd.grad(function(x).sum(), x)
    with forward_ad.dual_level():
        (found,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    assert torch.equal(found, expected)
