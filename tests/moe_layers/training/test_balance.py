"""`update_balance` moves the balancing bias."""

import dataclasses
import functools

import pytest
import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from moe_layers import Losses, MoE, MoEConfig, Routing, update_balance
from moe_layers.training.balance import not_counting
from support.oracle import make_layer

BIASED = MoEConfig(8, 4, 4, 1, routing=Routing(score="sigmoid", balancing_bias=True))


def test_the_bias_evens_out_the_load_and_never_enters_a_weight():
    layer, x = make_layer(BIASED), torch.randn(400, 8) + 1
    assert layer(x).stats.imbalance > 1.5
    for _ in range(600):
        update_balance(layer)
        out = layer(x)
    assert out.stats.imbalance < 1.1
    scores = (x @ layer.router.weight.T).sigmoid()
    torch.testing.assert_close(out.route.scores, scores.gather(1, out.route.experts))


def test_the_bias_and_the_counts_stay_exact_in_a_bf16_model():
    layer = MoE(BIASED)
    balancing = layer.router.balancing
    balancing.bias += 1.0005
    layer.bfloat16()
    balancing.own_load += torch.tensor([257, 256, 256, 255])
    update_balance(layer)
    assert balancing.bias.tolist() == pytest.approx([0.9995, 1.0005, 1.0005, 1.0015], abs=1e-6)
    layer.load_state_dict({k: v.bfloat16() for k, v in layer.state_dict().items()}, assign=True)
    assert layer.router.balancing.bias.dtype == torch.float32


def test_evaluation_is_not_counted():
    layer = MoE(BIASED).eval()
    layer(torch.randn(9, 8))
    update_balance(layer)
    assert not layer.router.balancing.bias.any()


def test_a_dummy_batch_is_not_counted():
    layer = MoE(BIASED)
    with not_counting(layer):
        layer(torch.randn(9, 8))
    layer(torch.randn(5, 8))
    assert layer.router.balancing.own_load.sum() == 5


@pytest.mark.parametrize("frozen", ["", "router"])
@pytest.mark.parametrize("on_purpose", [False, True])
def test_a_frozen_router_keeps_its_choices(frozen, on_purpose):
    routing = dataclasses.replace(BIASED.routing, balance_when_frozen=on_purpose)
    layer, x = make_layer(dataclasses.replace(BIASED, routing=routing)), torch.randn(200, 8) + 1
    layer.get_submodule(frozen).requires_grad_(False)
    first = layer(x).route.experts
    for _ in range(50):
        update_balance(layer)
        last = layer(x).route.experts
    assert torch.equal(first, last) != on_purpose
    assert layer.router.balancing.own_load.sum() == 200, "the counts start anew all the same"


def selective(policy):
    def contexts():
        return create_selective_checkpoint_contexts(policy, allow_cache_entry_mutation=True)

    return lambda block, x: checkpoint(block, x, use_reentrant=False, context_fn=contexts)


def keeping(wanted):
    kinds = {True: CheckpointPolicy.MUST_SAVE, False: CheckpointPolicy.PREFER_RECOMPUTE}
    return selective(lambda _, op, *arguments, **options: kinds[wanted(str(op))])


RECOMPUTING = {
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "not reentrant": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "nested": lambda block, x: checkpoint(
        functools.partial(checkpoint, block, use_reentrant=False), x, use_reentrant=True
    ),
    "keeping matmuls": keeping(lambda op: "mm" in op),
    "keeping our ops": keeping(lambda op: "moe_layers" in op),
    "keeping what is not in place": keeping(lambda op: "_." not in op),
    "compiled inside": lambda block, x: checkpoint(
        torch.compile(block, backend="aot_eager"), x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("recompute", RECOMPUTING.values(), ids=RECOMPUTING)
def test_counts_biases_and_gradients_do_not_depend_on_recomputing(recompute):
    def train(call):
        torch.manual_seed(0)
        layer = make_layer(dataclasses.replace(BIASED, losses=Losses(global_batch=1)))

        def block(x):
            out = layer(x)
            return out.hidden.square().mean() + out.aux_loss

        sum(call(block, x.requires_grad_()) for x in torch.randn(2, 20, 8)).backward()
        load = layer.router.balancing.own_load.clone()
        update_balance(layer)
        return load, layer.router.balancing.bias, layer.router.weight.grad

    torch.testing.assert_close(train(recompute), train(lambda block, x: block(x)))
