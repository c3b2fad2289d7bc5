"""Attention over each token's own blocks, block by block (see `plans/selection.py`).

A program holds KEYS keys of one block, which has PARTS such parts, and gathers the queries that
chose it, ROWS at a time. A row is a choice in one of the GROUP heads that share the key head. Each
row has a partial result of its own, and `merge` and `add_key_sums` add those in a fixed order.
"""

import triton
import triton.language as tl

from moe_layers.kernels.triton_backend.device.attention import (
    LOG2_E,
    exp_less,
    load_vectors,
    matmul,
    peak_of,
    scores_of,
    softmax_state,
    store_vectors,
    unpadded,
)
from moe_layers.kernels.triton_backend.device.primitives import dot, dropout_multipliers, narrow

_SIZES = ["key_heads", "num_blocks", "queries", "keys", "first_token", "tokens", "threshold"]


@triton.jit
def _keys_of(
    segment: tl.tensor, starts: tl.tensor, key_heads: tl.tensor, num_blocks: tl.tensor,
    KEYS: tl.constexpr, PARTS: tl.constexpr,
) -> tuple:  # fmt: skip
    """This program's key head over all sequences, its keys' positions, and which of them exist."""
    stream = segment // num_blocks
    bounds = starts + stream // key_heads * (num_blocks + 1) + segment % num_blocks
    positions = tl.load(bounds) + tl.program_id(0) % PARTS * KEYS + tl.arange(0, KEYS)
    return stream, positions, positions < tl.load(bounds + 1)


@triton.jit
def _gather(
    order: tl.tensor, top: tl.tensor, count: tl.tensor, token_base: tl.tensor,
    GROUP: tl.constexpr, CHOICES: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr,
) -> tuple:  # fmt: skip
    """For the next rows: whether they exist, their tokens, heads in the group, and partial rows."""
    rows = top + tl.arange(0, ROWS)
    live, head = rows < count, rows % GROUP
    choice = tl.load(order + rows // GROUP, mask=live, other=0).to(tl.int32)
    partial = (choice.to(tl.int64) * PARTS + tl.program_id(0) % PARTS) * GROUP + head
    return live, choice // CHOICES + token_base, head.to(tl.int64), partial


@triton.jit(do_not_specialize=_SIZES)
def attend_selected(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    padding: tl.tensor, dropout_keys: tl.tensor, starts: tl.tensor, positions: tl.tensor,
    order: tl.tensor, segments: tl.tensor, firsts: tl.tensor, ends: tl.tensor,
    key_heads: tl.int32, num_blocks: tl.int32, queries: tl.int32, keys: tl.int32,
    first_token: tl.int32, tokens: tl.int32,
    scale: tl.float32, softcap: tl.tensor, threshold: tl.int32, keep_scale: tl.float32,
    partial_out: tl.tensor, partial_lse: tl.tensor,
    DIM: tl.constexpr, DIM_PADDED: tl.constexpr, WIDTH: tl.constexpr, WIDTH_PADDED: tl.constexpr,
    GROUP: tl.constexpr, CHOICES: tl.constexpr, CAUSAL: tl.constexpr, FOLDED: tl.constexpr,
    PRECISION: tl.constexpr, KEYS: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    task = tl.program_id(0) // PARTS
    first = tl.load(firsts + task)
    count = (tl.load(ends + task) - first).to(tl.int32) * GROUP
    stream, at_keys, here = _keys_of(
        tl.load(segments + task), starts, key_heads, num_blocks, KEYS, PARTS
    )
    batch, key_head, places = stream // key_heads, stream % key_heads, at_keys.to(tl.int64)
    here = unpadded(padding, batch * keys, at_keys, here & (count > 0))
    k += batch * k_batch + key_head * k_head
    v += batch * v_batch + key_head * v_head
    q += batch * q_batch + key_head * GROUP * q_head
    my_keys = load_vectors(k, places * k_row, here, DIM, DIM_PADDED)
    my_values = load_vectors(v, places * v_row, here, WIDTH, WIDTH_PADDED)
    viewers = tl.where(here, at_keys if CAUSAL else 0, keys)  # the first position that sees each
    for top in range(0, count, ROWS):
        live, token, head, partial = _gather(
            order + first, top, count, first_token - stream * tokens, GROUP, CHOICES, PARTS, ROWS
        )
        theirs = load_vectors(q, head * q_head + token * q_row, live, DIM, DIM_PADDED)
        scores, _ = scores_of(
            dot(theirs, tl.trans(my_keys), None, PRECISION), scale, softcap, FOLDED
        )
        at_queries = tl.load(positions + token, mask=live, other=0)
        scores = tl.where(viewers[None, :] <= at_queries[:, None], scores, float("-inf"))
        peak = peak_of(scores, scale, FOLDED)
        base = tl.where(peak == float("-inf"), 0.0, peak)
        weights = exp_less(scores, base[:, None], 0.0, scale, FOLDED)
        sums = tl.sum(weights, 1)
        sums = tl.where(sums == 0, 1.0, sums)
        if dropout_keys is not None:
            rows = (stream * GROUP + head) * queries + token
            own_keys = tl.load(dropout_keys + rows, mask=live, other=0)
            weights *= dropout_multipliers(
                own_keys[:, None], at_keys[None, :], threshold, keep_scale
            )
        total = dot(narrow(weights, my_values.dtype), my_values, None, PRECISION)
        store_vectors(partial_out, partial, live, total * (1 / sums)[:, None], WIDTH)
        tl.store(partial_lse + partial, peak + tl.log(sums), mask=live)


@triton.jit(do_not_specialize=_SIZES)
def attend_selected_backward(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    padding: tl.tensor, dropout_keys: tl.tensor, starts: tl.tensor, positions: tl.tensor,
    order: tl.tensor, segments: tl.tensor, firsts: tl.tensor, ends: tl.tensor,
    key_heads: tl.int32, num_blocks: tl.int32, queries: tl.int32, keys: tl.int32,
    first_token: tl.int32, tokens: tl.int32,
    scale: tl.float32, softcap: tl.tensor, threshold: tl.int32, keep_scale: tl.float32,
    grad: tl.tensor, lse: tl.tensor, delta: tl.tensor,
    partial_q: tl.tensor, partial_k: tl.tensor, partial_v: tl.tensor,
    DIM: tl.constexpr, DIM_PADDED: tl.constexpr, WIDTH: tl.constexpr, WIDTH_PADDED: tl.constexpr,
    GROUP: tl.constexpr, CHOICES: tl.constexpr, CAUSAL: tl.constexpr, FOLDED: tl.constexpr,
    PRECISION: tl.constexpr, KEYS: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are [keys, rows]. Each program has KEYS rows of `partial_k` and `partial_v`."""
    task = tl.program_id(0) // PARTS
    first = tl.load(firsts + task)
    count = (tl.load(ends + task) - first).to(tl.int32) * GROUP
    stream, at_keys, exists = _keys_of(
        tl.load(segments + task), starts, key_heads, num_blocks, KEYS, PARTS
    )
    batch, key_head, places = stream // key_heads, stream % key_heads, at_keys.to(tl.int64)
    exists &= count > 0
    here = unpadded(padding, batch * keys, at_keys, exists)
    k += batch * k_batch + key_head * k_head
    v += batch * v_batch + key_head * v_head
    q += batch * q_batch + key_head * GROUP * q_head
    my_keys = load_vectors(k, places * k_row, here, DIM, DIM_PADDED)
    my_values = load_vectors(v, places * v_row, here, WIDTH, WIDTH_PADDED)
    viewers = tl.where(here, at_keys if CAUSAL else 0, keys)
    key_total = tl.zeros((KEYS, DIM_PADDED), tl.float32)
    value_total = tl.zeros((KEYS, WIDTH_PADDED), tl.float32)
    for top in range(0, count, ROWS):
        live, token, head, partial = _gather(
            order + first, top, count, first_token - stream * tokens, GROUP, CHOICES, PARTS, ROWS
        )
        rows = (stream * GROUP + head) * queries + token
        theirs = load_vectors(q, head * q_head + token * q_row, live, DIM, DIM_PADDED)
        their_grad = load_vectors(grad, rows * WIDTH, live, WIDTH, WIDTH_PADDED)
        peak, rest, shared = softmax_state(lse, delta, rows[None, :], live[None, :])
        dots = dot(my_keys, tl.trans(theirs), None, PRECISION)
        scores, slope = scores_of(dots, scale, softcap, FOLDED)
        at_queries = tl.load(positions + token, mask=live, other=0)
        scores = tl.where(viewers[:, None] <= at_queries[None, :], scores, float("-inf"))
        weights, kept = exp_less(scores, peak, rest, scale, FOLDED), 1.0
        if dropout_keys is not None:
            own_keys = tl.load(dropout_keys + rows, mask=live, other=0)
            kept = dropout_multipliers(own_keys[None, :], at_keys[:, None], threshold, keep_scale)
        value_total = matmul(
            narrow(weights * kept, theirs.dtype), their_grad, value_total, PRECISION
        )
        grad_weights = dot(my_values, tl.trans(their_grad), None, PRECISION) * kept
        grad_scores = narrow(weights * (grad_weights - shared) * slope, theirs.dtype)
        key_total = matmul(grad_scores, theirs, key_total, PRECISION)
        of_queries = dot(tl.trans(my_keys), grad_scores, None, PRECISION)
        store_vectors(partial_q, partial, live, tl.trans(of_queries) * scale, DIM)
    own = tl.program_id(0).to(tl.int64) * KEYS + tl.arange(0, KEYS)
    store_vectors(partial_k, own, exists, key_total * scale, DIM)
    store_vectors(partial_v, own, exists, value_total, WIDTH)


@triton.jit(do_not_specialize=["count", "queries", "first_token", "tokens"])
def merge(
    partial: tl.tensor, partial_lse: tl.tensor, chosen: tl.tensor, out: tl.tensor, lse: tl.tensor,
    count: tl.int32, queries: tl.int32, first_token: tl.int32, tokens: tl.int32,
    WIDTH: tl.constexpr, WIDTH_PADDED: tl.constexpr, GROUP: tl.constexpr, CHOICES: tl.constexpr,
    PARTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each query's sum of its partial rows. With `partial_lse`, they are parts of one softmax."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, token, head = rows < count, rows // GROUP, rows % GROUP
    peak, sums = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, WIDTH_PADDED), tl.float32)
    for slot in range(CHOICES * PARTS):
        exists = tl.load(chosen + token * CHOICES + slot // PARTS, mask=live, other=-1) >= 0
        at = (token * (CHOICES * PARTS) + slot) * GROUP + head
        part = load_vectors(partial, at * WIDTH, exists, WIDTH, WIDTH_PADDED).to(tl.float32)
        if partial_lse is not None:
            own = tl.load(partial_lse + at, mask=exists, other=float("-inf"))
            top = tl.maximum(peak, own)
            base = tl.where(top == float("-inf"), 0.0, top)
            shrink, share = tl.exp2((peak - base) * LOG2_E), tl.exp2((own - base) * LOG2_E)
            peak, sums = top, sums * shrink + share
            total, part = total * shrink[:, None], part * share[:, None]
        total += part
    targets = (token // tokens * GROUP + head) * queries + first_token + token % tokens
    if partial_lse is not None:
        sums = tl.where(sums == 0, 1.0, sums)
        total /= sums[:, None]
        tl.store(lse + 2 * targets, peak, mask=live)
        tl.store(lse + 2 * targets + 1, tl.log(sums), mask=live)
    store_vectors(out, targets, live, total, WIDTH)


@triton.jit(do_not_specialize=["key_heads", "num_blocks", "keys"])
def add_key_sums(
    partial: tl.tensor, bounds: tl.tensor, starts: tl.tensor, sums: tl.tensor,
    key_heads: tl.int32, num_blocks: tl.int32, keys: tl.int32,
    WIDTH: tl.constexpr, WIDTH_PADDED: tl.constexpr, KEYS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to each segment's gradient what its tasks have found."""
    segment = (tl.program_id(0) // PARTS).to(tl.int64)
    first, end = tl.load(bounds + segment), tl.load(bounds + segment + 1)
    stream, at_keys, exists = _keys_of(segment, starts, key_heads, num_blocks, KEYS, PARTS)
    exists &= first < end
    rows = stream * keys + at_keys
    total = load_vectors(sums, rows * WIDTH, exists, WIDTH, WIDTH_PADDED)
    for task in range(first, end):
        own = (task * PARTS + tl.program_id(0) % PARTS).to(tl.int64) * KEYS + tl.arange(0, KEYS)
        total += load_vectors(partial, own * WIDTH, exists, WIDTH, WIDTH_PADDED)
    store_vectors(sums, rows, exists, total, WIDTH)
