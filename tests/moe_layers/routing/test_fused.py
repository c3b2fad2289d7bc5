"""The Triton router, and the router's matmuls on tensor cores."""

import dataclasses

import pytest
import torch

from moe_layers import Capacity, Losses, MoEConfig, Routing
from moe_layers.kernels import select
from moe_layers.kernels.ops import router as fused
from moe_layers.routing import logits
from moe_layers.routing.losses import router_losses, weighted_sum
from support.oracle import assert_close, make_layer, relative_error
from support.routings import DETERMINISTIC

on_triton = pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=pytest.mark.gpu), *["cpu"] * (not torch.cuda.is_available())],
)


def config(count, k, losses=None, capacity=None, **routing):
    losses = losses or Losses(balance=1, z=0.1)
    return MoEConfig(12, 4, count, k, routing=Routing(**routing), losses=losses, capacity=capacity)


CONFIGS = DETERMINISTIC | {
    "deepseek": config(
        256, 8, score="sigmoid", groups=8, top_groups=4, group_rank_by=2, balancing_bias=True
    ),
    "odd groups": config(15, 4, groups=3, top_groups=2, score="softmax_after_top_k"),
    "groups of one": config(6, 2, groups=6, top_groups=3, score="sigmoid", renormalize=False),
    "biased softmax": config(60, 3, Losses(global_batch=1), Capacity(0.8), balancing_bias=True),
    "first choices": config(9, 3, Losses(counting="first", sequence=1), balancing_bias=True),
    "top 1": config(5, 1, score="sigmoid"),
    "all experts": config(3, 3, Losses(balance=1)),
}


def results(config, backend, device, dtype, x, padding):
    torch.manual_seed(1)
    router = make_layer(dataclasses.replace(config, backend=backend)).router.to(device, dtype)
    if config.routing.balancing_bias:
        router.balancing.bias.copy_(0.1 * torch.randn(config.num_experts))
    x = x.to(device, dtype).requires_grad_()
    route = router(x, padding.to(device))
    assert (route.fused_load is not None) == (backend == "triton")
    losses = router_losses(router, route, (2, len(x) // 2))
    scores = route.scores.masked_fill(route.experts == config.num_experts, 0)
    total = (scores * torch.randn(scores.shape).to(scores)).sum()
    inputs = {"x": x, **dict(router.named_parameters())}
    grads = torch.autograd.grad(total + weighted_sum(losses, config.losses), [*inputs.values()])
    exact = [one.cpu() for one in (route.experts, route.demand, route.evidence.choices)]
    gradients = dict(zip(inputs, grads, strict=True))
    return exact, {"scores": scores, "probs": route.probs} | losses | gradients


@on_triton
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_it_equals_the_steps_in_fp64(config, device):
    x, padding = torch.randn(74, 12), torch.rand(74) < 0.2
    found = results(config, "triton", device, torch.float32, x, padding)
    expected = results(config, "torch", "cpu", torch.float64, x, padding)
    torch.testing.assert_close(found[0], expected[0])
    assert_close(found[1], expected[1])


@on_triton
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_it_passes_its_self_check(config, device):
    rule, device = make_layer(config).router._rule(), torch.device(device)
    kind = (config.num_experts, config.top_k > 2, config.routing.balancing_bias, rule)
    found, expected = (
        fused.self_check_results(select.load(name, "router"), device, *kind)
        for name in ("triton", "torch")
    )
    assert_close(dict(enumerate(found)), dict(enumerate(expected)))


@on_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
@pytest.mark.parametrize("score", ["softmax", "sigmoid", "softmax_after_top_k"])
def test_any_logits_give_distinct_experts_that_exist(device, score):
    values = torch.tensor([0.0, torch.nan, torch.inf, -torch.inf, 3e38, -3.4e38])
    given = torch.cat([values[:, None].expand(-1, 15), values[torch.randint(6, (50, 15))]])
    found = fused.route(given.to(device), None, None, fused.Rule(4, score, True, 3, 2, 2))
    for chosen in (found.experts, found.unsteered):
        assert all(len({*row} & {*range(15)}) == 4 for row in chosen.tolist())
    assert found.counts.sum(1).tolist() == [4 * 56] * 2
    assert found.scores[1].isnan().all()


@on_triton
def test_the_ops_pass_opcheck(device):
    x, padding = torch.randn(9, 6, device=device, requires_grad=True), torch.rand(9) < 0.3
    bias, sums = torch.rand(6, device=device), torch.rand(6, device=device, requires_grad=True)
    routing = (x, padding.to(device), bias, *fused.Rule(3, "sigmoid", True, 2, 1, 2))
    balancing = (torch.arange(6, device=device), sums, 3)
    for op, arguments in ((fused._route, routing), (fused._balance, balancing)):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tensor_cores(request, monkeypatch):
    """A device with `torch.mm(..., out_dtype=)`. A CPU gets it for this test, by its definition."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        if request.param == "cpu":
            monkeypatch.setattr(logits, "_has_fp32_output", lambda _: True)
            library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
        yield request.param


@pytest.mark.parametrize(("of_x", "of_weight"), logits._EXACT_PAIRS, ids=str)
@pytest.mark.parametrize("size", [1e-2, 1e-8], ids=["usual", "too small for fp16"])
def test_half_inputs_give_the_logits_of_an_fp32_matmul(tensor_cores, of_x, of_weight, size):
    x = (300 * torch.randn(500, 256)).to(tensor_cores, of_x).requires_grad_()
    weight = torch.randn(64, 256).to(tensor_cores, of_weight).requires_grad_()
    assert logits._uses_tensor_cores(x, weight)
    found, grad = logits.linear(x, weight, None, None), size * torch.randn(500, 64).to(x.device)
    expected = x.double() @ weight.double().T
    assert found.dtype == torch.float32 and relative_error(found, expected) < 2e-6
    best = expected.topk(8).values
    assert ((expected.gather(1, found.topk(8).indices) - best).abs() <= 1e-5 * best.abs()).all()
    grad_x, grad_weight = torch.autograd.grad(found, (x, weight), grad)
    eps = torch.finfo(of_x).eps
    assert relative_error(grad_weight, grad.double().T @ x.double()) < eps
    assert size < 1e-7 or relative_error(grad_x, grad.double() @ weight.double()) < eps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_pieces_of_an_fp32_weight_stay_exact_under_inductor(device):
    weight = torch.randn(8, 64, device=device)
    for split in (logits.bf16_pieces, torch.compile(logits.bf16_pieces, fullgraph=True)):
        assert torch.equal(split(weight).double().view(3, 8, 64).sum(0), weight.double())
