"""`update_balance` moves the balancing bias."""

import pytest
import torch

from moe_layers import MoE, MoEConfig, Routing, update_balance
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
