"""What holds under every option, and the random ones by their statistics."""

import copy
import dataclasses
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_layers import Capacity, Losses, MoE, MoEConfig, Noise, Routing, Shared
from moe_layers.options import flatten, options_of
from support.backends import on_every_backend
from support.oracle import assert_close, assert_same_bits, layer_results, make_layer
from support.routings import DETERMINISTIC, EVERY

on_every_routing = pytest.mark.parametrize("config", EVERY.values(), ids=EVERY)
PROBS = torch.tensor([0.5, 0.25, 0.15, 0.1])
MANY = 40_000
ERROR = 4 * 0.5 / math.sqrt(MANY)  # four standard deviations of a share, at most


def steered(top_k, **options):
    """A layer whose logits are its input."""
    layer = make_layer(MoEConfig(4, 4, 4, top_k, **options))
    layer.router.weight.data = torch.eye(4)
    return layer


def route_of(top_k, **options):
    return steered(top_k, **options).router(PROBS.log().expand(MANY, 4))


def shares(experts):
    return experts.bincount(minlength=5)[:4] / len(experts)


def test_the_shared_configs_use_every_option():
    used = {
        path
        for config in EVERY.values()
        for path, value in flatten(config).items()
        if value not in (None, options_of(MoEConfig)[path].default)
    }
    groups = ("routing.", "noise.", "losses.", "capacity.", "shared.")
    assert {path for path in options_of(MoEConfig) if path.startswith(groups)} - used == {
        "routing.balance_when_frozen", "routing.random_logits",
        "routing.renormalize", "routing.group_rank_by", "routing.balancing_rate",
        "losses.balance", "capacity.eval_factor",
    }  # fmt: skip


@on_every_backend
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_every_backend_runs_every_option(name, backend, device):
    layer = make_layer(dataclasses.replace(DETERMINISTIC[name], backend=backend), device=device)
    exact = MoE(DETERMINISTIC[name], dtype=torch.float64)
    exact.load_state_dict(layer.state_dict())
    x, grad = torch.randn(2, 2, 9, 12)
    assert_close(
        layer_results(layer, x.to(device), grad.to(device)), layer_results(exact, x.double(), grad)
    )


@on_every_routing
def test_gradients_match_finite_differences(config):
    layer = make_layer(config, dtype=torch.float64)
    names, weights = zip(*layer.named_parameters(), strict=True)

    def run(x, *weights):
        torch.manual_seed(1)
        if layer.router.balancing:
            layer.router.balancing.reset()
        out = torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), x)
        return out.hidden, out.aux_loss

    x = torch.randn(2, 5, 12, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(run, (x, *weights), fast_mode=True)


@on_every_routing
def test_padding_changes_nothing_whatever_it_holds(config):
    layer = make_layer(config).eval()
    x, grad = torch.randn(2, 2, 13, 12)
    padding = torch.arange(13).expand(2, 13) >= 9
    found = layer_results(layer, x.masked_fill(padding[..., None], torch.nan), grad, padding)
    for name in ("y", "x"):
        assert not found[name][padding].any()
        found[name] = found[name][:, :9]
    assert_close(found, layer_results(layer, x[:, :9], grad[:, :9]))
    in_training = layer_results(layer.train(), x / ~padding[..., None], grad, padding)
    assert all(tensor.isfinite().all() for tensor in in_training.values())


@on_every_routing
@pytest.mark.parametrize("shape", [(0, 12), (2, 0, 12), (12,)])
def test_no_tokens_and_one_token(config, shape):
    found = layer_results(make_layer(config), torch.randn(shape), torch.randn(shape))
    assert all(tensor.isfinite().all() for tensor in found.values())


@on_every_routing
def test_half_precision_and_autocast(config):
    layer, x = make_layer(config), torch.randn(2, 9, 12)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = layer(x)
    for out in (mixed, layer.bfloat16()(x.bfloat16())):
        assert (out.hidden.dtype, out.aux_loss.dtype) == (torch.bfloat16, torch.float32)


@on_every_routing
def test_nothing_is_read_back_from_the_device(config):
    layer = MoE(config, device="meta")
    x = torch.empty(2, 5, 12, device="meta", requires_grad=True)
    out = layer(x, torch.empty(2, 5, dtype=torch.bool, device="meta"))
    (out.hidden.sum() + out.aux_loss).backward()
    assert x.grad.is_meta
    assert out.stats.dropped.is_meta


@on_every_routing
@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_repeats_the_noise_and_counts_once(config, reentrant):
    first, x = make_layer(config), torch.randn(2, 2, 9, 12, requires_grad=True)

    def train(layer, call):
        torch.manual_seed(1)
        # As in a pipeline, the second forward pass comes before the first backward.
        for hidden, loss in [call(lambda batch: layer(batch)[:2], batch) for batch in x]:
            (hidden.square().sum() + loss).backward()
        counts = {"load": balancing.own_load} if (balancing := layer.router.balancing) else {}
        return counts | {name: p.grad for name, p in layer.named_parameters()}

    second = copy.deepcopy(first)
    assert_same_bits(
        train(first, lambda run, batch: checkpoint(run, batch, use_reentrant=reentrant)),
        train(second, lambda run, batch: run(batch)),
    )


@on_every_routing
def test_evaluation_draws_no_random_number(config):
    layer, x = make_layer(config).eval(), torch.randn(9, 12)
    before = torch.get_rng_state()
    layer(x)
    assert torch.equal(torch.get_rng_state(), before)


@on_every_routing
def test_a_state_dict_restores_the_layer_and_no_other(config):
    layer, other, x = make_layer(config).eval(), MoE(config).eval(), torch.randn(9, 12)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x).hidden, layer(x).hidden)
    scaled = dataclasses.replace(config, routing=dataclasses.replace(config.routing, scale=7))
    with pytest.raises(ValueError, match=r"routing\.scale is 7"):
        MoE(scaled).load_state_dict(layer.state_dict())


def test_a_token_of_zeros_has_no_cosine_and_no_huge_gradient():
    layer = MoE(MoEConfig(4, 4, 4, routing=Routing(score="cosine")))
    layer(torch.zeros(1, 4)).aux_loss.backward()
    assert not layer.router.cosine.bias.grad.any()


def test_jitter_is_uniform_and_reaches_the_router_alone():
    layer, x = steered(1, noise=Noise(jitter=0.1)), torch.tensor([9.0, 1, 1, 1]).expand(MANY, 4)
    out = layer(x)
    factors = out.route.evidence.clean_logits / x
    assert 0.9 <= factors.min() < 0.901
    assert 1.099 < factors.max() <= 1.1
    assert factors.std().item() == pytest.approx(0.1 / math.sqrt(3), rel=0.01)
    unweighted = out.hidden / out.route.scores
    torch.testing.assert_close(unweighted, unweighted[:1].expand(MANY, 4))


def test_logit_noise_is_normal():
    probs = route_of(1, noise=Noise(logits=0.3)).probs
    gap = (probs[:, 0] / probs[:, 1] / 2).log() / (0.3 * math.sqrt(2))
    assert [gap.mean().item(), gap.std().item()] == pytest.approx([0, 1], abs=0.02)
    assert (gap.abs() < 1).float().mean().item() == pytest.approx(0.6827, abs=ERROR)


def test_a_sampled_second_expert_follows_the_other_probabilities():
    route = route_of(2, noise=Noise(second_expert="sampled"))
    assert not route.experts[:, 0].any()
    assert shares(route.experts[:, 1]).tolist() == pytest.approx([0, 0.5, 0.3, 0.2], abs=ERROR)
    chosen = PROBS[route.experts]
    torch.testing.assert_close(route.scores, chosen / chosen.sum(1, keepdim=True))


def test_a_sampled_first_expert_follows_the_probabilities_within_its_groups():
    noise = Noise(first_expert="sampled")
    assert shares(route_of(1, noise=noise).experts[:, 0]) == pytest.approx(PROBS, abs=ERROR)
    grouped = route_of(1, noise=noise, routing=Routing(groups=2))
    assert shares(grouped.experts[:, 0]).tolist() == pytest.approx([2 / 3, 1 / 3, 0, 0], abs=ERROR)


@pytest.mark.parametrize(("late", "expected"), [(False, 2 / 3), (True, 0.5)])
def test_a_random_second_expert_is_taken_at_twice_its_score(late, expected):
    routing = Routing(renormalize_after_drop=late)
    route = route_of(2, noise=Noise(second_expert="random"), routing=routing)
    assert not route.experts[:, 0].any()
    assert shares(route.experts[:, 1]).tolist() == pytest.approx([0, expected, 0, 0], abs=ERROR)


def test_output_masking_zeroes_its_share_and_evaluation_gives_the_mean():
    layer, x = steered(1, noise=Noise(output_masking=0.2)), PROBS.log().expand(MANY, 4)
    hidden, mean = layer(x).hidden, layer.eval()(x[:1]).hidden
    kept = hidden[hidden.any(1)]
    assert len(kept) / MANY == pytest.approx(0.8, abs=ERROR)
    torch.testing.assert_close(0.8 * kept, mean.expand_as(kept))


def test_a_random_overflow_favours_no_position():
    kept = route_of(1, capacity=Capacity(1, overflow="random")).experts == 0
    assert kept.sum() == MANY // 4
    assert kept.view(4, -1).float().mean(1).tolist() == pytest.approx([0.25] * 4, abs=2 * ERROR)


@pytest.mark.parametrize("rule", options_of(Capacity)["overflow"].rule.choices)
def test_no_place_is_given_twice_and_a_dropped_choice_adds_exactly_zero(rule):
    layer = steered(3, capacity=Capacity(0.6, overflow=rule), bias=True)
    x = torch.randn(50, 4) + torch.tensor([2.0, 1, 0, -3])
    out = layer(x)
    assert torch.equal(out.stats.tokens_per_expert, out.route.demand.clamp(max=23))
    assert out.stats.dropped.item() == pytest.approx(1 - out.stats.tokens_per_expert.sum() / 150)
    spared = (out.route.experts != 0).all(1)
    assert (spared & (x.argmin(1) != 0)).any(), "some token lost its place at expert 0"
    layer.experts.w_out.data[0] = layer.experts.b_out.data[0] = 1e30
    torch.manual_seed(0)
    before = layer.experts(x, out.route.experts, out.route.scores, dtype=x.dtype)
    assert torch.equal(before[spared], out.hidden[spared])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"routing": Routing(groups=3)}, "routing.groups=3 .* divisor"),
        ({"routing": Routing(groups=4), "top_k": 3}, "routing.top_groups=1 .* use 2"),
        ({"routing": Routing(top_groups=2)}, "routing.top_groups=2"),
        ({"routing": Routing(groups=4, group_rank_by=3)}, "routing.group_rank_by=3"),
        ({"routing": Routing(score="softmax_after_top_k", renormalize=False)}, "sums to 1"),
        (
            {"routing": Routing(balancing_bias=True), "noise": Noise(first_expert="sampled")},
            "steer",
        ),
        ({"routing": Routing(score="softmax_after_top_k"), "top_k": 1}, "cut the router"),
        ({"losses": Losses(load_importance=1)}, "set noise.logits"),
        ({"shared": Shared(gate="sigmoid")}, "set shared.hidden_dim"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MoEConfig(8, 8, 8, **options)
