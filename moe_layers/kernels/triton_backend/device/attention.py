"""Block-sparse attention with an online softmax.

A program takes OWNED positions of one task (see `schedule.py`), and visits that task's live blocks
VISITED positions at a time. Offsets are 64-bit.
"""

import triton
import triton.language as tl

from moe_layers.kernels.triton_backend.device.primitives import (
    dot,
    dropout_multipliers,
    narrow,
    store,
)

_TASK_FIELDS = tl.constexpr(9)
_SIZES = ["heads", "heads_per_key", "queries", "keys", "threshold"]


@triton.jit
def _load_vectors(
    origin: tl.tensor, stride: tl.tensor, indices: tl.tensor, live: tl.tensor,
    DIM: tl.constexpr, DIM_PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    dims = tl.arange(0, DIM_PADDED)[None, :]
    pointers = origin + indices.to(tl.int64)[:, None] * stride + dims
    return tl.load(pointers, mask=live[:, None] & (dims < DIM), other=0.0)


@triton.jit
def _store_vectors(
    to: tl.tensor, rows: tl.tensor, live: tl.tensor, values: tl.tensor, DIM: tl.constexpr
) -> None:
    dims = tl.arange(0, values.shape[1])[None, :]
    store(to + rows[:, None] * DIM + dims, values, live[:, None] & (dims < DIM))


@triton.jit
def _read_task(
    tasks: tl.tensor, BLOCK: tl.constexpr, OWNED: tl.constexpr, VISITED: tl.constexpr
) -> tuple:
    task = tasks + (tl.program_id(0) // (BLOCK // OWNED)).to(tl.int64) * _TASK_FIELDS
    within = tl.program_id(0) % (BLOCK // OWNED) * OWNED
    start, end = tl.load(task + 2).to(tl.int32) + within, tl.load(task + 3).to(tl.int32)
    owned = start + tl.arange(0, OWNED)
    first_entry = tl.load(task + 6)
    steps = (tl.load(task + 7) - first_entry).to(tl.int32) * (BLOCK // VISITED)
    return (
        tl.load(task), tl.load(task + 1), owned, owned < end,
        tl.load(task + 4).to(tl.int32), tl.load(task + 5).to(tl.int32),
        first_entry, tl.where(start < end, steps, 0),
        tl.load(task + 8) + within + tl.arange(0, OWNED),
    )  # fmt: skip


@triton.jit
def _visit(
    blocks: tl.tensor,
    step: tl.tensor,
    document_start: tl.tensor,
    BLOCK: tl.constexpr,
    VISITED: tl.constexpr,
) -> tl.tensor:
    block = tl.load(blocks + step // (BLOCK // VISITED))
    return (
        document_start + block * BLOCK + step % (BLOCK // VISITED) * VISITED + tl.arange(0, VISITED)
    )


@triton.jit
def _unpadded(
    padding: tl.tensor, row: tl.tensor, positions: tl.tensor, live: tl.tensor
) -> tl.tensor:
    if padding is not None:
        live &= tl.load(padding + row + positions, mask=live, other=1) == 0
    return live


@triton.jit
def _scores(
    dots: tl.tensor, queries: tl.tensor, keys: tl.tensor, seen: tl.tensor, first_query: tl.tensor,
    bias: tl.tensor, bias_at: tl.tensor, bias_row: tl.tensor, bias_column: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`queries` and `keys` are positions that broadcast to the tile, either way round."""
    if CAUSAL:
        seen &= keys <= queries
    if bias is not None:
        place = (queries - first_query).to(tl.int64) * bias_row + keys.to(tl.int64) * bias_column
        dots += tl.load(bias + bias_at + place, mask=seen, other=0.0)
    return tl.where(seen, dots, float("-inf"))


@triton.jit(do_not_specialize=_SIZES)
def attend(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    bias: tl.tensor, bias_batch: tl.int64, bias_head: tl.int64, bias_row: tl.int64,
    bias_column: tl.int64,
    padding: tl.tensor, dropout_keys: tl.tensor, tasks: tl.tensor, blocks: tl.tensor,
    heads: tl.int32, heads_per_key: tl.int32, queries: tl.int32, keys: tl.int32,
    scale: tl.float32, threshold: tl.int32, keep_scale: tl.float32,
    out: tl.tensor, lse: tl.tensor,
    DIM: tl.constexpr, DIM_PADDED: tl.constexpr, BLOCK: tl.constexpr, CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr, OWNED: tl.constexpr, VISITED: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, owned, live, document_start, document_end, entry, steps, targets = _read_task(
        tasks, BLOCK, OWNED, VISITED
    )
    first_query = keys - queries
    k += batch * k_batch + head // heads_per_key * k_head
    v += batch * v_batch + head // heads_per_key * v_head
    mine = _load_vectors(
        q + batch * q_batch + head * q_head, q_row, owned - first_query, live, DIM, DIM_PADDED
    )
    if dropout_keys is not None:
        own_keys = tl.load(
            dropout_keys + (batch * heads + head) * queries + owned - first_query,
            mask=live,
            other=0,
        )
    highest = tl.full((OWNED,), float("-inf"), tl.float32)
    sums = tl.zeros((OWNED,), tl.float32)
    total = tl.zeros((OWNED, DIM_PADDED), tl.float32)
    for step in range(steps):
        visited = _visit(blocks + entry, step, document_start, BLOCK, VISITED)
        there = _unpadded(padding, batch * keys, visited, visited < document_end)
        theirs = _load_vectors(k, k_row, visited, there, DIM, DIM_PADDED)
        scores = _scores(
            dot(mine, tl.trans(theirs), None, PRECISION) * scale,
            owned[:, None], visited[None, :], live[:, None] & there[None, :], first_query,
            bias, batch * bias_batch + head * bias_head, bias_row, bias_column, CAUSAL,
        )  # fmt: skip
        top = tl.maximum(highest, tl.max(scores, 1))
        shift = tl.where(top == float("-inf"), 0.0, top)
        shrink, weights = tl.exp(highest - shift), tl.exp(scores - shift[:, None])
        highest, sums = top, sums * shrink + tl.sum(weights, 1)
        if dropout_keys is not None:
            weights *= dropout_multipliers(
                own_keys[:, None], visited[None, :], threshold, keep_scale
            )
        values = _load_vectors(v, v_row, visited, there, DIM, DIM_PADDED)
        total = dot(narrow(weights, values.dtype), values, total * shrink[:, None], PRECISION)
    sums = tl.where(sums == 0, 1.0, sums)  # it saw nothing: zeros, and a highest score of -inf
    _store_vectors(out, targets, live, total / sums[:, None], DIM)
    tl.store(lse + 2 * targets, highest, mask=live)
    tl.store(lse + 2 * targets + 1, tl.log(sums), mask=live)


@triton.jit(do_not_specialize=_SIZES)
def attend_backward(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    bias: tl.tensor, bias_batch: tl.int64, bias_head: tl.int64, bias_row: tl.int64,
    bias_column: tl.int64,
    padding: tl.tensor, dropout_keys: tl.tensor, tasks: tl.tensor, blocks: tl.tensor,
    heads: tl.int32, heads_per_key: tl.int32, queries: tl.int32, keys: tl.int32,
    scale: tl.float32, threshold: tl.int32, keep_scale: tl.float32,
    grad: tl.tensor, lse: tl.tensor, delta: tl.tensor, first: tl.tensor, second: tl.tensor,
    DIM: tl.constexpr, DIM_PADDED: tl.constexpr, BLOCK: tl.constexpr, CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr, OWNED: tl.constexpr, VISITED: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of q; or, with `second`, those of k and v, on the transposed tiles."""
    batch, head, owned, live, document_start, document_end, entry, steps, targets = _read_task(
        tasks, BLOCK, OWNED, VISITED
    )
    first_query, query_row = keys - queries, (batch * heads + head) * queries
    q += batch * q_batch + head * q_head
    k += batch * k_batch + head // heads_per_key * k_head
    v += batch * v_batch + head // heads_per_key * v_head
    grad += query_row * DIM
    if second is None:
        here = live
        mine = _load_vectors(q, q_row, owned - first_query, here, DIM, DIM_PADDED)
        my_pair = _load_vectors(grad, DIM, owned - first_query, here, DIM, DIM_PADDED)
    else:
        here = _unpadded(padding, batch * keys, owned, live)
        mine = _load_vectors(k, k_row, owned, here, DIM, DIM_PADDED)
        my_pair = _load_vectors(v, v_row, owned, here, DIM, DIM_PADDED)
    first_total = tl.zeros((OWNED, DIM_PADDED), tl.float32)
    second_total = tl.zeros((OWNED, DIM_PADDED), tl.float32)
    for step in range(steps):
        visited = _visit(blocks + entry, step, document_start, BLOCK, VISITED)
        if second is None:
            there = _unpadded(padding, batch * keys, visited, visited < document_end)
            theirs = _load_vectors(k, k_row, visited, there, DIM, DIM_PADDED)
            their_pair = _load_vectors(v, v_row, visited, there, DIM, DIM_PADDED)
            at_queries, live_queries, at_keys = owned[:, None], here[:, None], visited[None, :]
        else:
            there = (visited < document_end) & (visited >= first_query)
            theirs = _load_vectors(q, q_row, visited - first_query, there, DIM, DIM_PADDED)
            their_pair = _load_vectors(grad, DIM, visited - first_query, there, DIM, DIM_PADDED)
            at_queries, live_queries, at_keys = visited[None, :], there[None, :], owned[:, None]
        scores = _scores(
            dot(mine, tl.trans(theirs), None, PRECISION) * scale,
            at_queries, at_keys, here[:, None] & there[None, :], first_query,
            bias, batch * bias_batch + head * bias_head, bias_row, bias_column, CAUSAL,
        )  # fmt: skip
        rows = query_row + at_queries - first_query
        scores -= tl.load(lse + 2 * rows, mask=live_queries, other=0.0)
        weights = tl.exp(scores - tl.load(lse + 2 * rows + 1, mask=live_queries, other=0.0))
        kept = 1.0
        if dropout_keys is not None:
            row_keys = tl.load(dropout_keys + rows, mask=live_queries, other=0)
            kept = dropout_multipliers(row_keys, at_keys, threshold, keep_scale)
        grad_weights = dot(my_pair, tl.trans(their_pair), None, PRECISION) * kept
        grad_scores = weights * (grad_weights - tl.load(delta + rows, mask=live_queries, other=0.0))
        first_total = dot(narrow(grad_scores, theirs.dtype), theirs, first_total, PRECISION)
        if second is not None:
            second_total = dot(
                narrow(weights * kept, theirs.dtype), their_pair, second_total, PRECISION
            )
    _store_vectors(first, targets, live, first_total * scale, DIM)
    if second is not None:
        _store_vectors(second, targets, live, second_total, DIM)
