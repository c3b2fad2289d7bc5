"""Scores that underflow or saturate in fp32 still give the shares that fp64's formulas give."""

import pytest
import torch

from moe_layers import Capacity, Losses, MoE, MoEConfig, Routing
from support.backends import on_every_backend


def routed(logits, backend="torch", device="cpu", capacity=None, **routing):
    """The tokens are the logits."""
    routing, count = Routing(**routing), logits.shape[1]
    options = {"routing": routing, "losses": Losses(balance=1), "capacity": capacity}
    layer = MoE(MoEConfig(count, 4, count, backend=backend, **options), device=device)
    layer.router.weight.data.copy_(torch.eye(count))
    if routing.balancing_bias:
        layer.router.balancing.bias[2:] += 2
    x = logits.to(device).requires_grad_()
    out = layer(x)
    slope = torch.autograd.grad(out.route.scores[:, 0].sum() + out.aux_loss, x)[0]
    return out, slope.cpu()


@on_every_backend
@pytest.mark.parametrize("shift", [-50, -200, 30])
def test_sigmoid_scores_far_from_zero(backend, device, shift):
    logits = torch.tensor([[-1.0, 0, 1, 2]]) + shift
    exact = logits.double().requires_grad_()
    scores = exact.sigmoid()[0]
    balance, first = 2 * scores[2:].sum() / scores.sum(), scores[3] / scores[2:].sum()
    out, slope = routed(logits, backend, device, score="sigmoid")
    assert out.route.experts.tolist() == [[3, 2]]
    assert out.route.scores[0].tolist() == pytest.approx([first.item(), 1 - first.item()])
    assert out.balance_loss.item() == pytest.approx(1.7616 if shift < 0 else 1, abs=1e-4)
    torch.testing.assert_close(slope, torch.autograd.grad(first + balance, exact)[0].float())


@on_every_backend
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_improbable_experts_that_the_bias_chose(backend, device, score):
    logits = torch.tensor([[0.0, 0, -120, -121]])
    out, slope = routed(logits, backend, device, score=score, balancing_bias=True)
    assert sorted(out.route.experts[0].tolist()) == [2, 3]
    assert sorted(out.route.scores[0].tolist()) == pytest.approx([0.268941, 0.731059], abs=1e-6)
    assert slope[0, 2:].abs().tolist() == pytest.approx([0.196612] * 2, abs=1e-6)


@pytest.mark.parametrize("score", ["softmax", "softmax_after_top_k", "sigmoid"])
def test_an_improbable_expert_that_is_left_after_dropping(score):
    logits = torch.tensor([[9.0, 8, -200, -200], [9, -200, -120, -200], [9, 8, 0, 0]])
    out, slope = routed(logits, capacity=Capacity(0.5), score=score, renormalize_after_drop=True)
    assert out.route.scores[1:].tolist() == [[0, 1], [0, 0]]
    assert slope.isfinite().all()
