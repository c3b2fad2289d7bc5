"""`routing.random_logits`. The Megatron tests hold it against Megatron's own layer."""

import torch
from torch.utils.checkpoint import checkpoint

from moe_layers import MoEConfig, Routing
from support.oracle import make_layer

CONFIG = MoEConfig(6, 4, 8, routing=Routing(random_logits=True, renormalize=False))


@torch.no_grad()
def test_equal_tokens_spread_evenly_in_evaluation_and_decoding_too():
    layer = make_layer(CONFIG).eval()
    assert layer(torch.ones(8000, 6)).stats.imbalance < 1.1
    assert layer(torch.ones(16, 6)).route.experts.unique().numel() > 4


def test_the_gradient_passes_straight_through_to_the_router():
    layer, x = make_layer(CONFIG), torch.randn(20, 6)
    torch.manual_seed(1)
    layer(x).route.scores.square().sum().backward()
    torch.manual_seed(1)
    logits = torch.randn(20, 8, requires_grad=True)
    logits.softmax(1).topk(2).values.square().sum().backward()
    torch.testing.assert_close(layer.router.weight.grad, logits.grad.T @ x)


def test_recomputation_draws_the_same():
    layer, x, found = make_layer(CONFIG), torch.randn(20, 6), []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=False)):
        torch.manual_seed(1)
        found.append(torch.autograd.grad(run(x).hidden.sum(), [*layer.parameters()]))
    torch.testing.assert_close(*found, rtol=0, atol=0)
