"""The balance losses by their formulas, and the balancing bias."""

import statistics

import pytest
import torch

from moe_layers import Losses, MoE, MoEConfig, Noise, Routing, update_balance
from support.oracle import make_layer

BIASED = MoEConfig(8, 4, 4, 1, routing=Routing(score="sigmoid", balancing_bias=True))


def test_the_sequence_loss_is_the_mean_of_each_sequences_own():
    layer, x = make_layer(MoEConfig(8, 4, 6, losses=Losses(sequence=1))), torch.randn(3, 9, 8)
    lengths = [9, 0, 4]
    out = layer(x, torch.arange(9) >= torch.tensor(lengths)[:, None])
    expected = (layer(x[0]).balance_loss + layer(x[2, :4]).balance_loss) / 2
    torch.testing.assert_close(out.stats.losses["sequence"], expected)


def test_the_global_loss_uses_the_load_of_the_step_so_far():
    layer, x = make_layer(MoEConfig(8, 4, 6, losses=Losses(global_batch=1))), torch.randn(2, 9, 8)
    first, second = layer(x[0]), layer(x[1])
    share = (first.route.demand + second.route.demand) / 36
    expected = 6 * (share * second.route.probs.mean(0)).sum()
    torch.testing.assert_close(second.stats.losses["global_batch"], expected)
    update_balance(layer)
    assert layer(x[1]).stats.losses["global_batch"] == second.balance_loss


def test_the_load_and_importance_loss_by_its_formula():
    config = MoEConfig(8, 4, 5, noise=Noise(logits=0.5), losses=Losses(load_importance=1))
    out = make_layer(config, dtype=torch.float64)(torch.randn(30, 8, dtype=torch.float64))
    _, clean, noisy = out.route.evidence
    load = [0.0] * 5
    for logits, drawn in zip(clean.tolist(), noisy.tolist(), strict=True):
        for expert, logit in enumerate(logits):
            load[expert] += 1 - statistics.NormalDist(logit, 0.5).cdf(sorted(drawn)[-2])
    importance = clean.softmax(1).sum(0).tolist()
    spreads = [statistics.variance(x) / statistics.mean(x) ** 2 for x in (load, importance)]
    assert out.stats.losses["load_importance"].item() == pytest.approx(sum(spreads) / 2)


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_that_was_built_on_the_meta_device_counts(assign):
    layer = MoE(BIASED, device="meta")
    if not assign:
        layer.to_empty(device="cpu")
    layer.load_state_dict(MoE(BIASED).state_dict(), assign=assign)
    layer(torch.randn(9, 8))
    assert layer.router.balancing.own_load.sum() == 9


def test_a_forgotten_update_is_noticed():
    router, x = MoE(BIASED).router, torch.randn(1, 8)
    with pytest.warns(UserWarning, match="without update_balance"):
        [router(x) for _ in range(1024)]
