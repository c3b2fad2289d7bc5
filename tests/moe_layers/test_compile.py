"""`torch.compile(fullgraph=True)`, forward and backward."""

import copy
import dataclasses

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_layers import Indexer, MoEConfig, SparseAttention, layouts
from moe_layers.kernels.ops.attention.op import Operands
from support.backends import on_every_backend
from support.oracle import assert_close, layer_results, make_layer
from support.routings import EVERY

BIG_BIRD = layouts.BigBird(block=16, num_random_blocks=1, attention="unidirectional")
DEFAULT = MoEConfig(12, 8, 8, 2)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiling(allowed):
    return torch.compiler.set_stance("default" if allowed else "fail_on_recompile")


def compare(config, compiler, lengths, device="cpu", compilations=1, **options):
    layer = make_layer(config, device=device)
    compiled = copy.deepcopy(layer)
    compiled.compile(backend=compiler, fullgraph=True, **options)
    for length in lengths:
        x, grad = torch.randn(2, 3, length, 12, device=device)
        padding, results = torch.rand(3, length, device=device) < 0.2, []
        for one in (compiled, layer):
            torch.manual_seed(length)
            with compiling(length in lengths[:compilations]):
                results.append(layer_results(one, x, grad, padding))
        assert_close(*results)
    if layer.router.balancing:
        assert torch.equal(compiled.router.balancing.own_load, layer.router.balancing.own_load)


@pytest.mark.parametrize("config", EVERY.values(), ids=EVERY)
@pytest.mark.slow
def test_every_option_compiles_once_for_all_token_counts(config):
    compare(config, "aot_eager", (5, 9, 70), dynamic=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_inductor runs them on the GPU")
@pytest.mark.slow
def test_the_triton_router_and_experts_compile_once_too():
    config = dataclasses.replace(EVERY["steered"], backend="triton")
    compare(config, "aot_eager", (5, 9), dynamic=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_inductor(device):
    compare(DEFAULT, "inductor", (5, 9, 70), device, dynamic=True)


def test_a_compiled_layer_that_is_recomputed_counts_once():
    layer, x = make_layer(EVERY["steered"]), torch.randn(3, 5, 12, requires_grad=True)
    compiled = torch.compile(lambda x: layer(x).hidden, backend="aot_eager", fullgraph=True)
    checkpoint(compiled, x, use_reentrant=False).sum().backward()
    assert layer.router.balancing.own_load.sum() == 3 * 5 * 3


@pytest.mark.slow
def test_without_a_hint_the_second_token_count_is_the_last_to_compile():
    compare(DEFAULT, "aot_eager", (5, 9, 70, 33), compilations=2)


def attention_results(attention, length):
    torch.manual_seed(length)
    q, k, v = (torch.randn(2, heads, length, 8, requires_grad=True) for heads in (4, 2, 2))
    y = attention(q, k, v, torch.rand(2, length) < 0.1)
    y.backward(torch.randn_like(y))
    return {"y": y, "q": q.grad, "k": k.grad, "v": v.grad}


@pytest.mark.parametrize(("compiler", "dropout"), [("aot_eager", 0.1), ("inductor", 0)])
@pytest.mark.slow
def test_the_attention_compiles_once_for_all_lengths(compiler, dropout):
    attention = SparseAttention(BIG_BIRD, 4, 160, dropout=dropout)
    compiled = torch.compile(attention, backend=compiler, fullgraph=True, dynamic=True)
    for length in (20, 77, 160):
        with compiling(length == 20):
            assert_close(attention_results(compiled, length), attention_results(attention, length))
    attention.layout[:, :, 0] = False  # a graph must not keep a stale layout
    assert_close(attention_results(compiled, 160), attention_results(attention, 160))


@pytest.mark.slow
def test_an_indexer_and_a_window_compile_once_for_all_lengths_and_steps():
    indexer, window = Indexer(8, 2, 8, pool=2), SparseAttention(layouts.Window(size=9), 2, 2**20)
    top_k = SparseAttention(layouts.TopK(block=16, num_blocks=4, scorer="indexer"), 2, 160)

    def loss_of(x, ids):
        out, loss, _ = top_k(x, x, x, document_ids=ids, index=indexer(x[:, 0]))
        return window(out, out, out).square().mean() + loss

    compiled = torch.compile(loss_of, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (77, 160):
        indexer.set_step(length)
        x, ids = (
            torch.randn(3, 2, length, 8, requires_grad=True),
            torch.arange(length).expand(3, -1) > 9,
        )
        with compiling(length == 77):
            found = [
                torch.autograd.grad(f(x, ids), [x, indexer.k_weight]) for f in (compiled, loss_of)
            ]
        torch.testing.assert_close(*found)


@on_every_backend
@pytest.mark.slow
def test_the_attentions_ops_pass_opcheck(backend, device):
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 1, 2, 20, 16, device=device).unbind())
    bias = torch.randn(20, 20, device=device, requires_grad=True)
    layout = BIG_BIRD.build(1, 2).to(device)
    sinks = torch.randn(2, device=device, requires_grad=True)
    arguments = (*Operands(q, k, v, 16, True, 0.25, bias, sinks, layout=layout, max_length=32),)
    forward = getattr(torch.ops.moe_layers, f"attention_{backend}")
    assert set(torch.library.opcheck(forward, arguments).values()) == {"SUCCESS"}
    plain = [x.detach() if torch.is_tensor(x) else x for x in (*arguments, q, *forward(*arguments))]
    backward = getattr(torch.ops.moe_layers, f"attention_{backend}_backward")
    assert set(torch.library.opcheck(backward, (*plain, True)).values()) == {"SUCCESS"}
