"""`layer(x, experts=...)`: the caller's choices, with today's scores and gradients."""

import copy
import functools

import pytest
import torch

from moe_layers import MoEConfig
from support.backends import on_every_backend
from support.oracle import (
    assert_close,
    assert_same_bits,
    layer_results,
    make_layer,
    per_token,
    reference_results,
)
from support.routings import EVERY


def replaying(layer, experts):
    layer = copy.deepcopy(layer)
    layer.forward = functools.partial(layer.forward, experts=experts)
    return layer


@pytest.mark.parametrize("config", EVERY.values(), ids=EVERY)
def test_a_layers_own_route_gives_the_same_bits_with_dropped_choices_too(config):
    layer, (x, grad) = make_layer(config), torch.randn(2, 3, 11, 12)
    padding, results, stats = torch.rand(3, 11) < 0.2, [], []
    torch.manual_seed(1)
    route = copy.deepcopy(layer)(x, padding).route
    assert config.capacity is None or route.overflow.any()
    for one in (replaying(layer, route.experts), layer):
        torch.manual_seed(1)
        results.append(layer_results(one, x, grad, padding))
        torch.manual_seed(1)
        stats.append(one(x, padding).stats)
    assert_same_bits(*results)
    assert stats[0].dropped == stats[1].dropped
    assert torch.equal(stats[0].tokens_per_expert, stats[1].tokens_per_expert)


@on_every_backend
def test_other_choices_get_todays_scores_and_gradients(backend, device):
    layer = make_layer(MoEConfig(12, 8, 8, 3, bias=True, backend=backend), device=device)
    (x, grad), chosen = torch.randn(2, 20, 12, device=device), torch.rand(20, 8).argsort()[:, :3]
    expected = reference_results(per_token, layer, x, grad, chosen=chosen)
    assert_close(layer_results(replaying(layer, chosen.to(device)), x, grad), expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_the_route_is_the_callers_in_either_shape(dtype):
    layer, x = make_layer(EVERY["cosine"]), torch.randn(2, 5, 12)
    chosen = torch.tensor([7, 0, 8]).repeat(2, 5, 1)  # far beyond the capacity
    for given in (chosen, chosen.flatten(0, 1)):
        assert torch.equal(layer(x, experts=given.to(dtype)).route.experts, chosen.flatten(0, 1))


def test_replay_compiles():
    layer, x = make_layer(EVERY["steered"]), torch.randn(2, 5, 12)
    chosen = torch.rand(10, 9).argsort()[:, :3]
    compiled = torch.compile(
        lambda x: layer(x, experts=chosen).hidden, backend="aot_eager", fullgraph=True
    )
    torch.testing.assert_close(compiled(x), layer(x, experts=chosen).hidden)


@pytest.mark.parametrize(
    ("experts", "message"),
    [
        (torch.zeros(10, 2), "experts is torch.float32: pass integers"),
        ([[0, 1]] * 10, "experts is list: pass integers"),
        (torch.zeros(10, 3).long(), r"top_k=2 choices for each token, as \[10, 2\]"),
        (torch.zeros(5, 2, 2).long(), r"experts has shape \[5, 2, 2\]"),
    ],
)
def test_choices_that_do_not_fit_are_refused(experts, message):
    with pytest.raises(ValueError, match=message):
        make_layer(MoEConfig(12, 8, 8))(torch.randn(2, 5, 12), experts=experts)
