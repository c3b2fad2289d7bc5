"""A run replays another's choices at near ties, and nowhere else."""

import copy

import pytest
import torch

from moe_layers import Capacity, Losses, MoE, MoEConfig, Routing, update_balance
from moe_layers.monitoring.route_replay import RouteReplay, replay_from, replayed_ties

STEERED = {"score": "sigmoid", "balancing_bias": True, "balancing_rate": 0.01}
OPTIONS = {
    "plain": {},
    "first choices": {"losses": Losses(counting="first")},
    "capacity": {"capacity": Capacity(0.7)},
    "bias": {"routing": Routing(bias=True, **STEERED)},
    "bias and capacity": {"routing": Routing(bias=True, **STEERED), "capacity": Capacity(0.7)},
    "groups": {"routing": Routing(bias=True, groups=2, top_groups=1, **STEERED)},
    "groups and capacity": {
        "routing": Routing(bias=True, groups=2, top_groups=1, **STEERED),
        "capacity": Capacity(0.7),
    },
    "renormalized after the drop": {
        "routing": Routing(bias=True, renormalize_after_drop=True, scale=2),
        "capacity": Capacity(0.7),
    },
}


def pair(gap, **options):
    """Two layers in which experts 4 to 7 score like 0 to 3: `gap` above them, and `gap` below."""
    options = {"routing": Routing(bias=True)} | options
    first = MoE(MoEConfig(8, 8, 8, top_k=options.pop("top_k", 3), backend="torch", **options))
    first.double().router.weight.data.copy_(torch.randn(4, 8).repeat(2, 1) / 2)
    second = copy.deepcopy(first)
    for layer, sign in ((first, 1), (second, -1)):
        layer.router.bias.data.copy_(torch.tensor([0.0] * 4 + [sign * gap] * 4))
    return first, second


def steps(layer, batches, folder=None):
    """Each step's gradients and balancing bias. `batches` is [step][microbatch]."""
    replay, results = folder and RouteReplay(layer, folder), []
    for step, microbatches in enumerate(batches, start=1):
        layer.zero_grad()
        for x in microbatches:
            out = layer(x, x[..., 0] > 1.5)
            (out.hidden.square().sum() + 100 * out.aux_loss).backward()
        if replay:
            replay.end_step(step, 0)
        update_balance(layer)
        results += [one.grad.clone() for one in layer.parameters()]
        results += [one.clone() for one in layer.buffers()]
    return torch.cat([one.flatten() for one in results])


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.fixture
def folders(tmp_path):
    replay_from(tmp_path / "recorded", tmp_path / "replayed")
    return tmp_path / "recorded", tmp_path / "replayed"


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("name", OPTIONS)
def test_near_ties_are_replayed(folders, name, top_k):
    first, second = pair(1e-6, top_k=top_k, **OPTIONS[name])
    batches = torch.randn(3, 2, 2, 16, 8).double()
    expected = steps(first, batches.flip(1), folders[0])
    assert error(steps(copy.deepcopy(second), batches), expected) > 1e-2
    assert error(steps(second, batches, folders[1]), expected) < 1e-5
    assert replayed_ties(folders[1]) > 0


def test_a_microbatch_is_put_together_from_the_parts_of_its_sequences(folders):
    first, second = pair(1e-6, top_k=1)
    x, recorder = torch.randn(2, 16, 8).double(), RouteReplay(first, folders[0])
    expected = []
    for rank, part in enumerate(x.chunk(4, 1)):
        expected.append(first(part).route.experts.view(2, 4))
        recorder.end_step(1, rank)
    assert (second(x).route.experts < 4).all()
    RouteReplay(second, folders[1])
    assert torch.equal(second(x).route.experts.view(2, 16), torch.cat(expected, 1))


@pytest.mark.parametrize("name", OPTIONS)
def test_scores_that_differ_by_more_than_rounding_are_not_replayed(folders, name):
    first, second = pair(5e-3, **OPTIONS[name])
    batches = torch.randn(1, 2, 2, 16, 8).double()
    steps(first, batches, folders[0])
    assert torch.equal(steps(copy.deepcopy(second), batches), steps(second, batches, folders[1]))
    assert replayed_ties(folders[1]) == 0


def test_a_wrong_choice_from_the_right_scores_is_not_replayed_among_near_ties(folders):
    first, second = pair(1e-6, top_k=1)
    x = torch.randn(16, 8).double()
    faulty, own = first(x).route.experts.clone(), second(x).route.experts
    faulty[5] = first(x).route.probs[5].argmin()
    recorder = RouteReplay(first, folders[0])
    first(x, experts=faulty)
    recorder.end_step(1, 0)
    RouteReplay(second, folders[1])
    found = second(x).route.experts
    assert (found != faulty).nonzero()[:, 0].tolist() == [5]
    assert found[5] == own[5]
