"""Choices, losses, capacity and statistics."""

import math

import pytest
import torch

from moe_layers import Capacity, Losses, MoE, MoEConfig
from moe_layers.kernels.plans.experts import sort_choices
from support.oracle import make_layer


def steered(config, logits):
    """A layer whose router passes its input through, and its output on `logits`."""
    layer = make_layer(config)
    layer.router.weight.data = torch.eye(config.num_experts)
    return layer(torch.as_tensor(logits, dtype=torch.float32))


def test_losses_and_statistics_of_a_known_routing():
    probs = torch.tensor([[0.5, 0.3, 0.1, 0.1], [0.6, 0.1, 0.25, 0.05]])
    out = steered(MoEConfig(4, 4, 4, 2, losses=Losses(z=0.1)), probs.log() + 3)
    assert out.route.experts.tolist() == [[0, 1], [0, 2]]
    torch.testing.assert_close(out.route.scores[0], torch.tensor([0.625, 0.375]))
    balance = 4 * (0.5 * 0.55 + 0.25 * 0.2 + 0.25 * 0.175)
    assert out.aux_loss.item() == pytest.approx(0.01 * balance + 0.1 * 9)
    assert out.stats.tokens_per_expert.tolist() == [2, 1, 1, 0]
    assert out.stats.tokens_per_expert_at(1).tolist() == [0, 1, 1, 0]
    assert out.stats.imbalance == 2
    assert out.stats.entropy.item() == pytest.approx(-(probs * probs.log()).sum().item() / 2)
    assert not out.stats.entropy.requires_grad


def test_top_1_gives_the_router_a_gradient_without_a_balance_loss():
    layer = MoE(MoEConfig(8, 8, 4, 1, losses=Losses(balance=0)))
    layer(torch.randn(9, 8)).hidden.square().sum().backward()
    assert layer.router.weight.grad.norm() > 1e-4


def test_counts_stay_exact_in_bf16():
    layer = MoE(MoEConfig(8, 8, 1, 1)).bfloat16()
    out = layer(torch.randn(257, 8).bfloat16())
    assert out.stats.tokens_per_expert.item() == 257
    assert out.aux_loss.dtype == torch.float32


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_nothing_is_read_back_from_the_device(backend):
    """Reading a value of a meta tensor fails."""
    config = MoEConfig(
        8, 8, 4, bias=True, dropout=0.1, losses=Losses(z=1), capacity=Capacity(1), backend=backend
    )
    layer = MoE(config, device="meta")
    x = torch.empty(2, 5, 8, device="meta", requires_grad=True)
    out = layer(x, torch.empty(2, 5, dtype=torch.bool, device="meta"))
    (out.hidden.sum() + out.aux_loss).backward()
    assert x.grad.is_meta
    assert out.stats.tokens_per_expert.is_meta
    assert out.stats.entropy.is_meta
    assert out.stats.imbalance.is_meta


@pytest.mark.gpu
def test_nothing_synchronises_on_a_gpu():
    layer = MoE(MoEConfig(64, 64, 4, bias=True, dropout=0.1), device="cuda", dtype=torch.bfloat16)
    x = torch.randn(99, 64, device="cuda", dtype=torch.bfloat16)
    for mode in ("default", "error"):  # the first call checks the back end
        torch.cuda.set_sync_debug_mode(mode)
        try:
            out = layer(x)
            (out.hidden.sum() + out.aux_loss + out.stats.imbalance).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert out.stats.backend == "triton"


@pytest.mark.parametrize(
    ("factor", "tokens", "k"), [(1.0, 31, 2), (0.3, 50, 3), (1.1, 40, 1), (1e-9, 9, 2)]
)
def test_capacity_queues_token_by_token(factor, tokens, k):
    logits = torch.randn(tokens, 4) + torch.tensor([2.0, 0, 0, 0])
    out = steered(MoEConfig(4, 4, 4, k, capacity=Capacity(factor)), logits)
    places = math.ceil(round(factor * k * tokens / 4, 12))
    taken, expected = [0] * 4, []
    for expert in logits.topk(k).indices.flatten().tolist():
        expected.append(expert if taken[expert] < places else 4)
        taken[expert] += 1
    assert out.route.experts.flatten().tolist() == expected
    assert out.stats.tokens_per_expert.max() == places
    assert not out.hidden[(out.route.experts == 4).all(1)].any()


def test_a_bad_token_takes_no_place_and_is_never_dropped():
    logits = torch.eye(2).repeat(2, 1)
    logits[[0, 3]] = torch.nan
    out = steered(MoEConfig(2, 4, 2, 1, capacity=Capacity(0.5)), logits)
    assert out.hidden.isnan().any(1).tolist() == [True, False, False, True]
    assert out.route.experts[1:3].flatten().tolist() == [1, 0]


def test_the_plan_gives_each_choice_one_row_of_its_expert():
    experts = torch.randint(6, (50, 3))
    choices, offsets, rows = sort_choices(experts, 5).with_rows(50)
    assert torch.equal(rows < 0, experts == 5)
    assert sorted(rows[rows >= 0].tolist()) == list(range(offsets[-1]))
    for token, choice in (experts < 5).nonzero().tolist():
        row, expert = rows[token, choice], experts[token, choice]
        assert offsets[expert] <= row < offsets[expert + 1]
        assert choices[row] == token * 3 + choice
