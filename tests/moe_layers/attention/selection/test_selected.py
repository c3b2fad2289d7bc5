"""`functional.selected_attention` against dense masked attention in fp64."""

import functools
import random

import pytest
import torch

from moe_layers import functional
from moe_layers.kernels import dropout
from moe_layers.kernels.ops.attention import products
from support.attention_oracle import (
    chosen_mask,
    dense_mask,
    found_results,
    masked_results,
    projections,
)
from support.backends import on_every_backend
from support.oracle import assert_close, assert_same_bits, relative_error


def random_blocks(tensors, block, count):
    """Some are -1, repeated, in the future or past the end."""
    q, k = tensors["q"], tensors["k"]
    shape = (*k.shape[:2], q.shape[2], count)
    return torch.randint(-1, k.shape[2] // block + 2, shape).to(q.device)


def expected(tensors, grad, blocks, block, causal=True, padding=None, documents=None, **options):
    batch, _, queries, _ = blocks.shape
    keys = tensors["k"].shape[2]
    mask = dense_mask(causal, batch, queries, keys, padding, documents)
    return masked_results(
        mask & chosen_mask(blocks, block, keys, documents), tensors, grad, **options
    )


def ours(blocks, block, **options):
    return functools.partial(functional.selected_attention, blocks=blocks, block=block, **options)


@on_every_backend
@pytest.mark.parametrize("seed", range(8))
def test_every_option_together(backend, device, seed):
    pick, block = random.Random(seed).choice, (16, 32, 64, 128)[seed % 4]
    length, dim = min(2 * block, 130) + pick([-1, 0, 7]), (1, 20, 256, 8, 64, 80, 16, 32)[seed]
    heads, key_heads = ((2, 2), (3, 1), (1, 1), (2, 1))[seed % 4]
    queries = (length, length, 5, 30, 1, length - 3, 40, 9)[seed]
    tensors, grad = projections(
        2, heads, length, dim, key_heads=key_heads, queries=queries, width=pick([dim, 12]),
        device=device,
    )  # fmt: skip
    if seed % 3 == 0:
        tensors["sink_logits"] = torch.randn(heads, device=device)
    position = torch.arange(length, device=device)
    masks = {
        "padding": pick([None, torch.stack([position < 5, position > length - 4])]),
        "documents": pick([None, torch.stack([position >= 5, position // (block + 3)]).long()]),
    }
    options = {"causal": seed % 3 != 1, "scale": pick([None, 0.1]), "softcap": pick([None, 2.0])}
    blocks = random_blocks(tensors, block, 3)
    found = found_results(ours(blocks, block, backend=backend, **options), tensors, grad, **masks)
    assert_close(found, expected(tensors, grad, blocks, block, **masks, **options))


@on_every_backend
def test_many_runs_of_tokens_and_a_block_that_all_choose(backend, device, monkeypatch):
    if backend == "triton":
        from moe_layers.kernels.triton_backend import selected

        monkeypatch.setattr(selected, "PARTIAL_BYTES", 1 << 14)
        monkeypatch.setattr(selected, "ROWS_PER_TASK", 32)
    length = 70 if backend == "triton" else 1100
    tensors, grad = projections(1, 3, length, 8, key_heads=1, device=device)
    blocks = random_blocks(tensors, 16, 3)
    blocks[..., 1] = 0
    found = found_results(ours(blocks, 16, backend=backend), tensors, grad)
    assert_close(found, expected(tensors, grad, blocks, 16))


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_error_is_at_most_twice_plain_pytorch(backend, device, dtype):
    tensors, grad = projections(1, 2, 100, 32, key_heads=1, device=device, dtype=dtype)
    blocks = random_blocks(tensors, 32, 3)
    exact, plain = (
        expected(tensors, grad, blocks, 32, dtype=one) for one in (torch.float64, dtype)
    )
    for name, value in found_results(ours(blocks, 32, backend=backend), tensors, grad).items():
        assert value.dtype == dtype
        assert relative_error(value, exact[name]) <= 2 * relative_error(plain[name], exact[name])


@on_every_backend
def test_dropout_matches_the_oracle_and_unread_keys_may_hold_anything(backend, device):
    tensors, grad = projections(1, 2, 60, 8, key_heads=1, queries=30, device=device)
    blocks = random_blocks(tensors, 16, 3)
    blocks[blocks == 1] = -1
    padding = torch.arange(60, device=device)[None] < 3
    torch.manual_seed(1)
    keys = dropout.draw_keys(tensors["q"][..., 0]).cpu()
    keep = dropout.multipliers(keys[..., None], torch.arange(60), 0.3, torch.float64)
    exact = expected(tensors, grad, blocks, 16, padding=padding, keep=keep)
    for name in "kv":
        tensors[name][:, :, :3] = tensors[name][:, :, 16:32] = torch.nan
    torch.manual_seed(1)
    attention = ours(blocks, 16, backend=backend, dropout=0.3)
    assert_close(found_results(attention, tensors, grad, padding), exact)


@on_every_backend
@pytest.mark.parametrize(
    ("batch", "length", "queries"), [(0, 5, 5), (2, 0, 0), (2, 5, 0), (1, 5, 5)]
)
def test_empty_inputs_and_empty_lists(backend, device, batch, length, queries):
    tensors, grad = projections(batch, 2, length, 4, queries=queries, device=device)
    blocks = torch.full((batch, 2, queries, 2), -1, device=device)
    found = found_results(ours(blocks, 16, backend=backend), tensors, grad)
    assert found["out"].shape == (batch, 2, queries, 4)
    assert not any(value.any() for value in found.values())


@pytest.mark.parametrize("key_heads", [1, 3])
def test_the_bits_do_not_depend_on_the_threads(key_heads):
    from moe_layers import SparseAttention, layouts

    tensors, grad = projections(1, 6, 1500, 16, key_heads=key_heads)
    before = torch.get_num_threads()
    for attention in (
        ours(random_blocks(tensors, 32, 6), 32, backend="cpp"),
        SparseAttention(layouts.BigBird(block=32), 6, 1500, backend="cpp"),
    ):
        try:
            found = [
                torch.set_num_threads(threads) or found_results(attention, tensors, grad)
                for threads in (1, 2, 5)
            ]
        finally:
            torch.set_num_threads(before)
        assert_same_bits(found[1], found[0])
        assert_same_bits(found[2], found[0])


def test_the_lists_are_never_read_back():
    """A tensor on the meta device has no values."""
    from moe_layers.kernels.ops.attention import op
    from moe_layers.kernels.torch_backend import selected

    tensors, grad = projections(1, 2, 600, 8, key_heads=1, device="meta")
    operands = op.Operands(*tensors.values(), 32, True, 1.0, blocks=random_blocks(tensors, 32, 4))
    assert len([*products.chunks(600, 1, torch.device("cpu"))]) > 1
    upstream = op.Upstream(grad, *op.run_forward(selected, operands))
    found = op.run_backward(selected, operands, upstream, False)
    assert [x.shape for x in found] == [x.shape for x in tensors.values()]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"blocks": torch.zeros(1, 4, 5, 2).long()},
            r"\[batch, key heads, queries, n\] = \[1, 2, 5",
        ),
        ({"blocks": torch.zeros(1, 2, 5, 2)}, "pass integers"),
        ({"blocks": torch.zeros(1, 2, 5, 0).long()}, "at least 1"),
        ({"block": 24}, "block=24 .* 16, 32, 64 or 128"),
        ({"softcap": 0}, "softcap=0"),
        ({"backend": "cuda"}, "backend='cuda'"),
        ({"sink_logits": torch.zeros(2)}, r"one for each of q's heads, \[4\]"),
    ],
)
def test_errors_say_what_to_change(change, message):
    arguments = {"blocks": torch.zeros(1, 2, 5, 2).long(), "block": 16} | change
    with pytest.raises(ValueError, match=message):
        functional.selected_attention(**projections(1, 4, 5, 8, key_heads=2)[0], **arguments)
