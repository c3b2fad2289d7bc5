"""Every layout and back end against dense masked attention in fp64."""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_layers import SparseAttention, layouts
from moe_layers.kernels import dropout
from moe_layers.kernels.plans.documents import Sequences
from moe_layers.kernels.plans.schedule import Shape, Task, schedule
from support.attention_oracle import expected_results, found_results, projections
from support.backends import on_every_backend
from support.oracle import assert_close, assert_same_bits, relative_error

MATRIX = torch.rand(2, 8, 8, generator=torch.Generator().manual_seed(0)) < 0.4
LAYOUTS = [
    layouts.Dense(),
    layouts.Fixed(
        num_local_blocks=2, different_layout_per_head=True, num_different_global_patterns=2
    ),
    layouts.Variable(num_random_blocks=1, local_window_blocks=[1, 2]),
    layouts.BigBird(different_layout_per_head=True),
    layouts.Longformer(global_block_indices=[2]),
    layouts.SlidingWindow(attention="bidirectional"),
    layouts.Custom(MATRIX),
]
on_every_layout = pytest.mark.parametrize(
    "layout", LAYOUTS, ids=lambda layout: type(layout).__name__
)


def one_head(length, block):
    return Shape(Sequences(length, ((0, length),), ((0,),)), 1, 0, block, length, False)


def check(attention, tensors, grad, **masks):
    found = found_results(attention, tensors, grad, **masks)
    assert_close(found, expected_results(attention, tensors, grad, **masks))
    return found


@on_every_backend
@on_every_layout
@pytest.mark.parametrize("causal", [False, True])
def test_every_layout(backend, device, layout, causal):
    attention = SparseAttention(layout, 2, 128, causal, backend=backend, device=device)
    check(attention, *projections(1, 2, 91, 8, device=device))


@on_every_backend
@pytest.mark.parametrize("seed", range(12))
def test_every_option_together(backend, device, seed):
    pick, block = random.Random(seed).choice, (16, 32, 64, 128)[seed % 4]
    length, dim = pick([block - 1, 2 * block, 2 * block + 7]), pick([1, 20, 64, 80, 256])
    layout = layouts.Custom(torch.rand(2, 3, 3) < 0.7, block=block)
    options = {"causal": pick([False, True]), "scale": pick([None, 0.1]), "backend": backend}
    attention = SparseAttention(layout, 2, 3 * block, device=device, **options)
    queries = pick([length, length, 5, length - 3])
    tensors, grad = projections(
        2, 2, length, dim, key_heads=pick([1, 2]), queries=queries, device=device
    )
    if shape := pick(
        [None, (2, 2, queries, length), (2, 1, length), (queries, length), (2, 1, 1, length)]
    ):
        tensors["bias"] = torch.randn(shape, device=device)
    position = torch.arange(length, device=device)
    padding = pick([None, torch.stack([position < 5, position > length - 4])])
    documents = pick([None, torch.stack([position >= 5, position // (block + 3)]).long()])
    check(attention, tensors, grad, padding=padding, documents=documents)


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_error_is_at_most_twice_plain_pytorch(backend, device, dtype):
    attention = SparseAttention(
        layouts.BigBird(block=32), 2, 160, True, backend=backend, device=device
    )
    tensors, grad = projections(1, 2, 150, 32, key_heads=1, device=device, dtype=dtype)
    exact, plain = (
        expected_results(attention, tensors, grad, kind) for kind in (torch.float64, dtype)
    )
    for name, value in found_results(attention, tensors, grad).items():
        assert value.dtype == dtype
        assert relative_error(value, exact[name]) <= 2 * relative_error(plain[name], exact[name]), (
            name
        )
    with torch.autocast(device, dtype):
        assert attention(tensors["q"].float(), tensors["k"], tensors["v"]).dtype == dtype


@on_every_backend
def test_global_rows_and_columns_are_cut_up_and_merged(backend, device):
    layout = layouts.Longformer(num_sliding_window_blocks=1)
    attention = SparseAttention(layout, 1, 320, dropout=0.0, backend=backend, device=device)
    for owns_keys in (False, True):
        plan = schedule(layout.build(1, 20), one_head(315, 16), "cpu", owns_keys)
        assert plan.parts.shape == (16, 2)
    tensors, grad = projections(1, 1, 315, 4, device=device)
    tensors["bias"] = torch.randn(315, device=device)
    check(attention, tensors, grad, padding=torch.arange(315, device=device)[None] >= 150)


def test_no_task_is_much_longer_than_the_mean():
    layout = layouts.BigBird(block=64).build(1, 640)
    for owns_keys in (False, True):
        plan = schedule(layout, one_head(40960, 64), "cpu", owns_keys)
        task = Task(*plan.tasks.T)
        sizes = task.end_entry - task.first_entry
        assert sizes.sum() == layout.sum()
        assert sizes.max() <= 4 * layout.sum() / 640


@on_every_backend
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_matches_the_oracle_given_its_mask_and_repeats(backend, device, reentrant):
    attention = SparseAttention(
        layouts.SlidingWindow(), 2, 64, dropout=0.3, backend=backend, device=device
    )
    tensors, grad = projections(1, 2, 40, 8, queries=30, device=device)
    tensors["bias"] = torch.randn(30, 40, device=device)
    torch.manual_seed(1)
    keys = dropout.draw_keys(tensors["q"][..., 0]).cpu()
    keep = dropout.multipliers(keys[..., None], torch.arange(40), 0.3, torch.float64)
    torch.manual_seed(1)
    found = found_results(attention, tensors, grad)
    assert_close(found, expected_results(attention, tensors, grad, keep=keep))
    torch.manual_seed(1)
    inputs = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    out = checkpoint(
        lambda q, k, v, bias: attention(q, k, v, bias=bias),
        *inputs.values(),
        use_reentrant=reentrant,
    )
    out.backward(grad)
    assert_same_bits({"out": out} | {name: x.grad for name, x in inputs.items()}, found)
    check(attention.eval(), tensors, grad)


@on_every_backend
@on_every_layout
def test_a_future_token_never_changes_an_earlier_output(backend, device, layout):
    attention = SparseAttention(layout, 2, 64, causal=True, backend=backend, device=device)
    tensors, _ = projections(1, 2, 50, 4, device=device)
    before = attention(**tensors)
    for first_changed in (37, 16, 1):
        for tensor in tensors.values():
            tensor[:, :, first_changed:] += 100
        assert torch.equal(attention(**tensors)[:, :, :first_changed], before[:, :, :first_changed])


@on_every_backend
def test_decoding_equals_the_full_pass_and_reads_only_live_blocks(backend, device):
    attention = SparseAttention(
        layouts.BigBird(attention="unidirectional"), 2, 128, backend=backend, device=device
    )
    tensors, _ = projections(1, 2, 120, 8, key_heads=1, device=device)
    full = attention(**tensors)
    for length in (1, 16, 17, 100, 120):
        unread = ~attention.layout[0, (length - 1) // 16].repeat_interleave(16)[:length, None]
        cache = [tensors[name][:, :, :length].masked_fill(unread, torch.nan) for name in "kv"]
        step = attention(tensors["q"][:, :, length - 1 : length], *cache)
        torch.testing.assert_close(step, full[:, :, length - 1 : length], atol=1e-6, rtol=1e-5)
    assert unread.any()


@on_every_backend
def test_a_query_that_sees_nothing_gives_zeros_and_padding_may_hold_anything(backend, device):
    attention = SparseAttention(
        layouts.Custom([[1, 0], [0, 0]]), 1, 32, True, backend=backend, device=device
    )
    tensors, grad = projections(2, 1, 30, 4, device=device)
    padding = torch.arange(30, device=device) < torch.tensor([[3], [30]], device=device)
    clean = check(attention, tensors, grad, padding=padding)
    for name in "kv":
        tensors[name] = tensors[name].masked_fill(padding[:, None, :, None], torch.nan)
    found = found_results(attention, tensors, grad, padding=padding)
    assert_same_bits(found, clean)
    for value in found.values():
        assert not (value[1].any() or value[0, :, :3].any() or value[0, :, 16:].any())
    hidden = found_results(
        attention, tensors | {"bias": torch.full((1,), -torch.inf, device=device)}, grad, padding
    )
    assert not any(value.any() for value in hidden.values())


@on_every_backend
@pytest.mark.parametrize(("batch", "length", "queries"), [(0, 5, 5), (2, 0, 0), (2, 5, 0)])
def test_empty_inputs(backend, device, batch, length, queries):
    attention = SparseAttention(layouts.Dense(), 2, 16, backend=backend, device=device)
    found = found_results(
        attention, *projections(batch, 2, length, 4, queries=queries, device=device)
    )
    assert found["out"].shape == (batch, 2, queries, 4)
    assert not any(value.any() for value in found.values())


def test_packed_documents_equal_separate_calls_and_may_exceed_the_longest_length():
    attention = SparseAttention(layouts.Longformer(num_sliding_window_blocks=1), 2, 64)
    tensors, _ = projections(1, 2, 130, 8)
    lengths = [50, 64, 16]
    ids = torch.tensor([7, 3, 7]).repeat_interleave(torch.tensor(lengths))[None]
    apart = [
        attention(*parts)
        for parts in zip(*(x.split(lengths, 2) for x in tensors.values()), strict=True)
    ]
    assert torch.equal(attention(**tensors, document_ids=ids), torch.cat(apart, 2))


@on_every_backend
@pytest.mark.parametrize("mask_value", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_that_a_finite_bias_hides_whole_averages_its_values(backend, device, mask_value):
    layout = layouts.Longformer(
        num_sliding_window_blocks=1
    )  # row 3 is global, and so comes in parts
    attention = SparseAttention(layout, 1, 320, backend=backend, device=device)
    tensors, grad = projections(1, 1, 300, 4, device=device)
    bias, v = torch.zeros(300, 1, device=device), tensors.pop("v").requires_grad_()
    bias[[3, 40]] = mask_value
    out = attention(**tensors, v=v, bias=bias)
    for row, seen in ((3, [*range(300)]), (40, [*range(16), *range(32, 48)])):
        torch.testing.assert_close(out[0, 0, row], v[0, 0, seen].mean(0))
    torch.testing.assert_close(
        torch.autograd.grad(out, v, grad)[0].sum(2), grad.sum(2), atol=1e-4, rtol=1e-4
    )
