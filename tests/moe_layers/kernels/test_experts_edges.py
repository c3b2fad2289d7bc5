"""Awkward inputs, repeatability and memory, on every back end."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_layers import Capacity, Losses, MoE, MoEConfig
from support.backends import on_every_backend
from support.oracle import FUNCTIONS, assert_close, assert_same_bits, layer_results, make_layer


def small(backend, device, **options):
    options = {"bias": True, "losses": Losses(z=0.01)} | options
    return make_layer(MoEConfig(19, 13, 4, 2, backend=backend, **options), device=device)


@on_every_backend
@pytest.mark.parametrize("shape", [(), (6,), (2, 3), (2, 1, 3, 2)])
def test_any_leading_shape(backend, device, shape):
    layer, x = small(backend, device), torch.randn(*shape, 19, device=device)
    assert torch.equal(layer(x).hidden, layer(x.reshape(-1, 19)).hidden.view(x.shape))


@on_every_backend
def test_strided_inputs_gradients_and_weights(backend, device):
    layer = small(backend, device)
    x = torch.randn(38, 5, 3, device=device)[::2].permute(2, 1, 0)
    grad = torch.randn(19, 1, 3, device=device).expand(19, 5, 3).permute(2, 1, 0)
    expected = layer_results(layer, x.contiguous(), grad.contiguous())
    layer.experts.w_out.data = layer.experts.w_out.data.mT.contiguous().mT
    assert_same_bits(layer_results(layer, x, grad), expected)


@on_every_backend
def test_weights_at_an_odd_offset_in_a_flat_buffer(backend, device):
    layer = make_layer(MoEConfig(16, 16, 2, 1, backend=backend), device=device)
    x, grad = torch.randn(2, 9, 16, device=device)
    expected = layer_results(layer, x, grad)
    for weight in layer.parameters():
        weight.data = torch.cat([weight.new_zeros(1), weight.data.flatten()])[1:].view_as(weight)
    assert_close(layer_results(layer, x, grad), expected, 1e-6)


@on_every_backend
@pytest.mark.parametrize("tokens", [0, 3], ids=["no tokens", "all padding"])
def test_nothing_to_do_gives_exact_zeros(backend, device, tokens):
    layer = small(backend, device, dropout=0.1, capacity=Capacity(1.0))
    x = torch.randn(2, tokens, 19, device=device)
    mask = torch.ones(2, tokens, dtype=torch.bool, device=device)
    results = layer_results(layer, x, x, mask if tokens else None)
    assert results["y"].shape == x.shape
    assert not any(value.any() for value in results.values())
    stats = layer(x, mask).stats
    assert (stats.tokens, stats.entropy, stats.imbalance) == (0, 0, 0)


@on_every_backend
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_idle_experts_get_exact_zeros(backend, device):
    loads = torch.tensor([162, 0, 2577, 446, 0, 83], device=device)
    layer = make_layer(MoEConfig(8, 8, 6, 1, bias=True, backend=backend), device=device)
    layer.router.weight.data = 20 * torch.eye(6, 8, device=device)
    x = torch.eye(6, 8, device=device).repeat_interleave(loads, 0)
    x = x + 0.05 * torch.randn_like(x)
    layer.experts.w_in.data[loads == 0] = torch.nan  # they are never read
    assert torch.equal(layer(x).stats.tokens_per_expert, loads)
    for name, gradient in layer_results(layer, x, torch.randn_like(x)).items():
        assert gradient.isfinite().all(), name
        if name.startswith("experts."):
            assert torch.equal(gradient.flatten(1).any(1), loads > 0), name
    overflowed = layer_results(layer, x[:5], torch.full_like(x[:5], torch.inf))
    assert not any(value[1:].any() for name, value in overflowed.items() if "experts." in name)


@on_every_backend
def test_padding_changes_nothing_whatever_it_holds(backend, device):
    layer = small(backend, device, capacity=Capacity(1.0))
    x, grad = torch.randn(2, 30, 19, device=device)
    mask = torch.rand(30, device=device) < 0.4
    expected = layer_results(layer, x[~mask], grad[~mask])
    found = layer_results(
        layer,
        x.masked_fill(mask[:, None], torch.nan),
        grad.masked_fill(mask[:, None], torch.inf),
        mask,
    )
    for name in ("y", "x"):
        assert not found[name][mask].any()
        found[name] = found[name][~mask]
    assert_close(found, expected, 1e-6)
    assert layer(x, mask).stats.tokens == (~mask).sum()


@on_every_backend
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
def test_a_bad_token_shows_in_the_loss_and_nowhere_else(backend, device, poison):
    for activation in FUNCTIONS:
        layer = small(backend, device, activation=activation)
        x = torch.randn(20, 19, device=device)
        clean, others = layer(x).hidden, torch.arange(20, device=device) != 7
        x[7, 3] = poison
        out = layer(x)
        # The bad token chooses other experts, which moves rows. A BLAS library, behind `torch` and
        # behind the interpreter's products, rounds a row according to its place.
        slack = 0 if (backend, device) in {("cpp", "cpu"), ("triton", "cuda")} else 1e-6
        torch.testing.assert_close(out.hidden[others], clean[others], atol=slack, rtol=slack)
        assert not out.hidden[7].isfinite().any()
        assert not out.aux_loss.isfinite()
        out.hidden.sum().backward()
        assert not layer.experts.w_out.grad.isfinite().all()


@on_every_backend
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_token_changes_no_other_bit_when_no_row_moves(backend, device):
    layer = make_layer(MoEConfig(19, 13, 3, top_k=3, backend=backend), device=device)
    x = torch.randn(20, 19, device=device)
    clean = layer(x).hidden
    x[0] = torch.nan
    assert torch.equal(layer(x).hidden[1:], clean[1:])


@on_every_backend
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_same_bits_again_and_on_recompute(backend, device, reentrant):
    layer = small(backend, device, dropout=0.2)
    x = torch.randn(70, 19, device=device, requires_grad=True)

    def forward(x):
        out = layer(x)
        return out.hidden, out.aux_loss

    def results(run):
        torch.manual_seed(3)
        x.grad = None
        layer.zero_grad()
        hidden, aux_loss = run(x)
        (hidden.square().sum() + aux_loss).backward()
        return {"y": hidden, "x": x.grad} | {k: v.grad for k, v in layer.named_parameters()}

    expected = results(forward)
    assert_same_bits(results(forward), expected)
    assert_same_bits(results(lambda x: checkpoint(forward, x, use_reentrant=reentrant)), expected)


def test_cpp_bits_do_not_depend_on_the_threads():
    experts = make_layer(MoEConfig(70, 90, 3, 2, backend="cpp")).experts
    x, scores = torch.randn(2000, 70, requires_grad=True), torch.rand(2000, 2)
    chosen = torch.rand(2000, 3).argsort()[:, :2]
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            y = experts(x, chosen, scores, dtype=torch.float32)
            results.append(
                dict(enumerate([y, *torch.autograd.grad(y, [x, *experts.parameters()], x)]))
            )
    finally:
        torch.set_num_threads(before)
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


@pytest.mark.parametrize("backend", ["cpp", "triton", "torch"])
@pytest.mark.parametrize("shape", [(512, 1024, 8, 2), (512, 128, 64, 8)], ids=["coarse", "fine"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_backward_keeps_little_more_than_input_and_pre_activation(
    backend, shape, dtype, activation
):
    config = MoEConfig(
        *shape,
        activation=activation,
        bias=True,
        dropout=0.1,
        losses=Losses(z=0.01),
        backend=backend,
    )
    layer = MoE(config, device="meta", dtype=dtype)
    x = torch.empty(2048, 512, device="meta", dtype=dtype, requires_grad=True)
    assert 1 <= _kept_ratio(layer, x, x.element_size()) <= 1.15


@on_every_backend
def test_autocast_keeps_no_copy_of_the_weights(backend, device):
    layer = MoE(MoEConfig(128, 256, 4, 2, backend=backend), device=device)
    x = torch.randn(32, 128, device=device, requires_grad=True)
    with torch.autocast(device, dtype=torch.bfloat16):
        assert 1 <= _kept_ratio(layer, x, 2) <= 1.15


def _kept_ratio(layer, x, pre_element_size):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer(x)
    for weight in layer.parameters():
        kept.pop(weight.untyped_storage()._cdata, None)
    pre = len(x) * layer.config.top_k * layer.experts.w_in.shape[1] * pre_element_size
    return sum(storage.nbytes() for storage in kept.values()) / (x.nbytes + pre)


@on_every_backend
def test_the_custom_ops_pass_opcheck(backend, device):
    experts = small(backend, device).experts
    chosen = torch.randint(4, (6, 2), device=device)
    x = torch.randn(6, 19, device=device, requires_grad=True)
    scores = torch.rand(6, 2, device=device, requires_grad=True)
    weights = (experts.w_in, experts.b_in, experts.w_out, experts.b_out)
    operands = (x, scores, *weights, None, "swiglu", 1.5, 1.0, 1.702, 0.0, torch.float32)
    arguments = (*operands, chosen, None, True)
    forward = getattr(torch.ops.moe_layers, f"experts_{backend}")
    assert set(torch.library.opcheck(forward, arguments).values()) == {"SUCCESS"}
    y, *kept = forward(*arguments)
    plain = [t.detach() if torch.is_tensor(t) else t for t in (*operands, *kept, y)]
    backward = getattr(torch.ops.moe_layers, f"experts_{backend}_backward")
    assert set(torch.library.opcheck(backward, (*plain, [True] * 6)).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_offsets_past_32_bits():
    """600,000 rows of width 4096 are more than 2**31 elements."""
    if torch.cuda.get_device_properties(0).total_memory < 38 * 2**30:
        pytest.skip("needs 38 GiB of GPU memory")
    layer = make_layer(
        MoEConfig(4096, 16, 2, 1, backend="triton"), device="cuda", dtype=torch.bfloat16
    )
    x = torch.randn(600_000, 4096, device="cuda", dtype=torch.bfloat16)
    route = layer.router(x[-1000:])
    chosen, scores = route.experts.repeat(600, 1), route.scores.detach().repeat(600, 1)

    def tail(start):
        part = x[start:].requires_grad_()
        y = layer.experts(part, chosen[start:], scores[start:], dtype=torch.bfloat16)
        return {"y": y[-1000:].clone(), "x": torch.autograd.grad(y, part, part)[0][-1000:].clone()}

    assert_close(tail(0), tail(599_000), 1e-3)


@on_every_backend
def test_a_weight_of_the_wrong_shape_never_reaches_a_kernel(backend, device):
    layer = small(backend, device)
    layer.experts.w_out.data = layer.experts.w_out.data.mT
    with pytest.raises(
        ValueError, match=r"experts.w_out has shape \[4, 13, 19\]: it must be \[4, 19, 13\]"
    ):
        layer(torch.randn(5, 19, device=device))


def test_reentrant_checkpointing_of_the_layer_itself_keeps_its_gradients():
    layer, x = small("cpp", "cpu"), torch.randn(5, 19, requires_grad=True)
    hidden, aux_loss, *_ = checkpoint(layer, x, use_reentrant=True)
    (hidden.sum() + aux_loss).backward()
    expected = layer_results(layer, x, torch.ones_like(x))
    assert all(torch.equal(p.grad, expected[name]) for name, p in layer.named_parameters())
