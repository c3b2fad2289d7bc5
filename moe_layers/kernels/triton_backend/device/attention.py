"""Block-sparse attention with an online softmax, and the steps that `selected.py` shares.

A program takes OWNED positions of one task (see `schedule.py`), and visits that task's live blocks
VISITED positions at a time: first those that need a mask, then, without one, the run of blocks that
are seen whole. Offsets are 64-bit.
"""

import triton
import triton.language as tl

from moe_layers.kernels.triton_backend.device.primitives import (
    dot,
    dropout_multipliers,
    narrow,
    store,
)

LOG2_E = tl.constexpr(1.4426950408889634)
_TASK_FIELDS = tl.constexpr(11)
_ENTRIES_AT_ONCE = tl.constexpr(128)
_SIZES = ["heads", "heads_per_key", "queries", "keys", "threshold", "window", "first_tokens"]


@triton.jit
def load_vectors(
    origin: tl.tensor, offsets: tl.tensor, live: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """`live` may be None."""
    dims = tl.arange(0, PADDED)[None, :]
    pointers = origin + offsets[:, None] + dims
    if live is not None:
        found = tl.load(pointers, mask=live[:, None] & (dims < DIM), other=0.0)
    elif DIM == PADDED:
        found = tl.load(pointers)
    else:
        found = tl.load(pointers, mask=dims < DIM, other=0.0)
    return found


@triton.jit
def store_vectors(
    to: tl.tensor, rows: tl.tensor, live: tl.tensor, values: tl.tensor, DIM: tl.constexpr
) -> None:
    dims = tl.arange(0, values.shape[1])[None, :]
    store(to + rows[:, None] * DIM + dims, values, live[:, None] & (dims < DIM))


@triton.jit
def unpadded(
    padding: tl.tensor, row: tl.tensor, positions: tl.tensor, live: tl.tensor
) -> tl.tensor:
    if padding is not None:
        live &= tl.load(padding + row + positions, mask=live, other=1) == 0
    return live


@triton.jit
def scores_of(
    dots: tl.tensor, scale: tl.tensor, softcap: tl.tensor, FOLDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """With the slope of their soft cap, which may be None. If FOLDED, `exp_less` scales them."""
    scores, slope = dots, 1.0
    if not FOLDED:
        scores *= scale
    if softcap is not None:
        x = scores / softcap
        square, small = x * x, tl.exp2(tl.abs(x) * (-2 * LOG2_E))
        far = tl.where(x < 0, small - 1, 1 - small) / (1 + small)  # it cancels near 0
        series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
        squashed = tl.where(square < 0.09, x + x * square * series, far)
        scores, slope = squashed * softcap, 1 - squashed * squashed
    return scores, slope


@triton.jit
def exp_less(
    scores: tl.tensor, peak: tl.tensor, rest: tl.tensor, scale: tl.tensor, FOLDED: tl.constexpr
) -> tl.tensor:
    """exp(score - peak - rest). If FOLDED, that is one multiply-add and one `exp2`."""
    if FOLDED:
        power = scores * (scale * LOG2_E) - (peak * LOG2_E + rest * LOG2_E)
    else:
        power = (scores - peak - rest) * LOG2_E
    return tl.exp2(power)


@triton.jit
def peak_of(scores: tl.tensor, scale: tl.tensor, FOLDED: tl.constexpr) -> tl.tensor:
    peak = tl.max(scores, 1)
    if FOLDED:
        peak *= scale
    return peak


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Few rows go into the columns: `wgmma` takes 64, and otherwise warps would repeat them."""
    if a.shape[0] < 64 and b.shape[1] >= 64 and a.dtype != tl.float32:
        if total is not None:
            total = tl.trans(total)
        found = tl.trans(dot(tl.trans(b), tl.trans(a), total, PRECISION))
    else:
        found = dot(a, b, total, PRECISION)
    return found


@triton.jit
def _read_task(tasks: tl.tensor, BLOCK: tl.constexpr, OWNED: tl.constexpr) -> tuple:
    task = tasks + (tl.program_id(0) // (BLOCK // OWNED)).to(tl.int64) * _TASK_FIELDS
    within = tl.program_id(0) % (BLOCK // OWNED) * OWNED
    start = tl.load(task + 2).to(tl.int32) + within
    end = tl.minimum(tl.load(task + 3).to(tl.int32), start + OWNED)
    first_entry = tl.load(task + 8)
    return (
        tl.load(task), tl.load(task + 1), start, end, tl.load(task + 4).to(tl.int32),
        tl.load(task + 5).to(tl.int32), tl.load(task + 6).to(tl.int32),
        tl.load(task + 7).to(tl.int32), first_entry,
        tl.where(start < end, tl.load(task + 9) - first_entry, 0).to(tl.int32),
        tl.load(task + 10) + within,
    )  # fmt: skip


@triton.jit
def _whole_steps(
    blocks: tl.tensor, entries: tl.tensor, origin: tl.tensor, low: tl.tensor, high: tl.tensor,
    start: tl.tensor, end: tl.tensor, window: tl.tensor, clear: tl.tensor, batch: tl.tensor,
    CAUSAL: tl.constexpr, BLOCK: tl.constexpr, VISITED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The steps whose keys all exist and are seen by all owned queries: the first, and how many."""
    if CAUSAL:
        high = tl.minimum(high, start + 1)
    if window is not None:
        low, high = tl.maximum(low, end - window), tl.minimum(high, start + window)
    if clear is not None:
        low = tl.maximum(low, tl.load(clear + 2 * batch))
        high = tl.minimum(high, tl.load(clear + 2 * batch + 1))
    before, until = 0, 0
    for first in range(0, entries, _ENTRIES_AT_ONCE):
        entry = first + tl.arange(0, _ENTRIES_AT_ONCE)
        starts = origin + tl.load(blocks + entry, mask=entry < entries, other=0) * BLOCK
        before += tl.sum(((entry < entries) & (starts < low)).to(tl.int32))
        until += tl.sum(((entry < entries) & (starts + BLOCK <= high)).to(tl.int32))
    first_step = (before * BLOCK + VISITED - 1) // VISITED
    return first_step, tl.maximum(until * BLOCK // VISITED - first_step, 0)


@triton.jit
def _visit(
    blocks: tl.tensor, entries: tl.tensor, origin: tl.tensor, low: tl.tensor, high: tl.tensor,
    step: tl.tensor, BLOCK: tl.constexpr, VISITED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A step's positions, and which of them exist. It may be part of a block, or several."""
    if VISITED <= BLOCK:
        first = tl.load(blocks + step // (BLOCK // VISITED)) * BLOCK
        visited = origin + first + step % (BLOCK // VISITED) * VISITED + tl.arange(0, VISITED)
    else:
        entry = step * (VISITED // BLOCK) + tl.arange(0, VISITED) // BLOCK
        firsts = tl.load(blocks + entry, mask=entry < entries, other=-1) * BLOCK
        visited = origin + firsts + tl.arange(0, VISITED) % BLOCK
    return visited, (low <= visited) & (visited < high)


@triton.jit
def _masked(
    scores: tl.tensor, queries: tl.tensor, keys: tl.tensor, seen: tl.tensor, shift: tl.tensor,
    window: tl.tensor, first_end: tl.tensor,
    bias: tl.tensor, bias_at: tl.tensor, bias_row: tl.tensor, bias_column: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`queries` and `keys` are positions that broadcast to the tile, either way round."""
    if CAUSAL:
        seen &= keys <= queries
    if window is not None:
        seen &= (tl.abs(queries - keys) < window) | (keys < first_end)
    if bias is not None:
        place = (queries - shift).to(tl.int64) * bias_row + keys.to(tl.int64) * bias_column
        scores += tl.load(bias + bias_at + place, mask=seen, other=0.0)
    return tl.where(seen, scores, float("-inf"))


@triton.jit(do_not_specialize=_SIZES)
def attend(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    bias: tl.tensor, bias_batch: tl.int64, bias_head: tl.int64, bias_row: tl.int64,
    bias_column: tl.int64,
    padding: tl.tensor, clear: tl.tensor, dropout_keys: tl.tensor,
    tasks: tl.tensor, blocks: tl.tensor,
    heads: tl.int32, heads_per_key: tl.int32, queries: tl.int32, keys: tl.int32,
    window: tl.tensor, first_tokens: tl.int32, scale: tl.float32, softcap: tl.tensor,
    threshold: tl.int32, keep_scale: tl.float32,
    out: tl.tensor, lse: tl.tensor,
    DIM: tl.constexpr, DIM_PADDED: tl.constexpr, WIDTH: tl.constexpr, WIDTH_PADDED: tl.constexpr,
    BLOCK: tl.constexpr, CAUSAL: tl.constexpr, FOLDED: tl.constexpr, PRECISION: tl.constexpr,
    OWNED: tl.constexpr, VISITED: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, start, end, origin, low, high, shift, entry, entries, target = _read_task(
        tasks, BLOCK, OWNED
    )
    blocks += entry
    k += batch * k_batch + head // heads_per_key * k_head
    v += batch * v_batch + head // heads_per_key * v_head
    owned = start + tl.arange(0, OWNED)
    live, rows = owned < end, (owned - shift).to(tl.int64)
    mine = load_vectors(q + batch * q_batch + head * q_head, rows * q_row, live, DIM, DIM_PADDED)
    if dropout_keys is not None:
        own_keys = tl.load(
            dropout_keys + (batch * heads + head) * queries + rows, mask=live, other=0
        )
    first_whole, wholes = 0, 0
    if bias is None:
        first_whole, wholes = _whole_steps(
            blocks, entries, origin, low, high, start, end, window, clear, batch,
            CAUSAL, BLOCK, VISITED,
        )  # fmt: skip
    highest = tl.full((OWNED,), float("-inf"), tl.float32)
    sums = tl.zeros((OWNED,), tl.float32)
    total = tl.zeros((OWNED, WIDTH_PADDED), tl.float32)
    for WHOLE in tl.static_range(2 if bias is None else 1):
        for at in range(wholes if WHOLE else (entries * BLOCK + VISITED - 1) // VISITED - wholes):
            step = first_whole + at if WHOLE else at + (at >= first_whole) * wholes
            visited, there = _visit(blocks, entries, origin, low, high, step, BLOCK, VISITED)
            if not WHOLE:
                there = unpadded(padding, batch * keys, visited, there)
            places = visited.to(tl.int64)
            theirs = load_vectors(k, places * k_row, None if WHOLE else there, DIM, DIM_PADDED)
            dots = matmul(mine, tl.trans(theirs), None, PRECISION)
            scores, _ = scores_of(dots, scale, softcap, FOLDED)
            if not WHOLE:
                scores = _masked(
                    scores, owned[:, None], visited[None, :], live[:, None] & there[None, :], shift,
                    window, origin + first_tokens,
                    bias, batch * bias_batch + head * bias_head, bias_row, bias_column, CAUSAL,
                )  # fmt: skip
            top = tl.maximum(highest, peak_of(scores, scale, FOLDED))
            base = tl.where(top == float("-inf"), 0.0, top)
            shrink = tl.exp2((highest - base) * LOG2_E)
            weights = exp_less(scores, base[:, None], 0.0, scale, FOLDED)
            highest, sums = top, sums * shrink + tl.sum(weights, 1)
            if dropout_keys is not None:
                weights *= dropout_multipliers(
                    own_keys[:, None], visited[None, :], threshold, keep_scale
                )
            values = load_vectors(v, places * v_row, None if WHOLE else there, WIDTH, WIDTH_PADDED)
            total = matmul(
                narrow(weights, values.dtype), values, total * shrink[:, None], PRECISION
            )
    sums = tl.where(sums == 0, 1.0, sums)  # it saw nothing: zeros, and a highest score of -inf
    targets = target + tl.arange(0, OWNED)
    store_vectors(out, targets, live, total / sums[:, None], WIDTH)
    tl.store(lse + 2 * targets, highest, mask=live)
    tl.store(lse + 2 * targets + 1, tl.log(sums), mask=live)


@triton.jit
def softmax_state(lse: tl.tensor, delta: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tuple:
    """The peak, the rest and the delta of these queries. One that is not live gets no weights."""
    peak = tl.load(lse + 2 * rows, mask=live, other=float("inf"))
    rest = tl.load(lse + 2 * rows + 1, mask=live, other=0.0)
    return peak, rest, tl.load(delta + rows, mask=live, other=0.0)


@triton.jit(do_not_specialize=_SIZES)
def attend_backward(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    bias: tl.tensor, bias_batch: tl.int64, bias_head: tl.int64, bias_row: tl.int64,
    bias_column: tl.int64,
    padding: tl.tensor, clear: tl.tensor, dropout_keys: tl.tensor,
    tasks: tl.tensor, blocks: tl.tensor,
    heads: tl.int32, heads_per_key: tl.int32, queries: tl.int32, keys: tl.int32,
    window: tl.tensor, first_tokens: tl.int32, scale: tl.float32, softcap: tl.tensor,
    threshold: tl.int32, keep_scale: tl.float32,
    grad: tl.tensor, lse: tl.tensor, delta: tl.tensor, first: tl.tensor, second: tl.tensor,
    DIM: tl.constexpr, DIM_PADDED: tl.constexpr, WIDTH: tl.constexpr, WIDTH_PADDED: tl.constexpr,
    BLOCK: tl.constexpr, CAUSAL: tl.constexpr, FOLDED: tl.constexpr, PRECISION: tl.constexpr,
    OWNED: tl.constexpr, VISITED: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of q; or, with `second`, those of k and v, on the transposed tiles."""
    batch, head, start, end, origin, low, high, shift, entry, entries, target = _read_task(
        tasks, BLOCK, OWNED
    )
    blocks += entry
    query_row = (batch * heads + head) * queries - shift  # plus a position: that query's row
    lse += 2 * query_row
    delta += query_row
    q += batch * q_batch + head * q_head - shift.to(tl.int64) * q_row
    k += batch * k_batch + head // heads_per_key * k_head
    v += batch * v_batch + head // heads_per_key * v_head
    grad += query_row * WIDTH
    owned = start + tl.arange(0, OWNED)
    live, rows = owned < end, owned.to(tl.int64)
    if second is None:
        here = live
        mine = load_vectors(q, rows * q_row, here, DIM, DIM_PADDED)
        my_pair = load_vectors(grad, rows * WIDTH, here, WIDTH, WIDTH_PADDED)
        peak, rest, shared = softmax_state(lse, delta, owned[:, None], here[:, None])
    else:
        here = unpadded(padding, batch * keys, owned, live)
        mine = load_vectors(k, rows * k_row, here, DIM, DIM_PADDED)
        my_pair = load_vectors(v, rows * v_row, here, WIDTH, WIDTH_PADDED)
    first_whole, wholes = 0, 0
    if bias is None and second is None:
        first_whole, wholes = _whole_steps(
            blocks, entries, origin, low, high, start, end, window, clear, batch,
            CAUSAL, BLOCK, VISITED,
        )  # fmt: skip
    first_total = tl.zeros((OWNED, DIM_PADDED), tl.float32)
    second_total = tl.zeros((OWNED, WIDTH_PADDED), tl.float32)
    # The keys' two sums leave no registers for a second loop. Their mask is one comparison.
    for WHOLE in tl.static_range(2 if bias is None and second is None else 1):
        for at in range(wholes if WHOLE else (entries * BLOCK + VISITED - 1) // VISITED - wholes):
            step = first_whole + at if WHOLE else at + (at >= first_whole) * wholes
            visited, there = _visit(blocks, entries, origin, low, high, step, BLOCK, VISITED)
            places = visited.to(tl.int64)
            if second is None:
                if not WHOLE:
                    there = unpadded(padding, batch * keys, visited, there)
                theirs = load_vectors(k, places * k_row, None if WHOLE else there, DIM, DIM_PADDED)
                their_pair = load_vectors(
                    v, places * v_row, None if WHOLE else there, WIDTH, WIDTH_PADDED
                )
                at_queries, live_queries, at_keys = owned[:, None], here[:, None], visited[None, :]
            else:
                theirs = load_vectors(q, places * q_row, there, DIM, DIM_PADDED)
                their_pair = load_vectors(grad, places * WIDTH, there, WIDTH, WIDTH_PADDED)
                at_queries, live_queries, at_keys = visited[None, :], there[None, :], owned[:, None]
            dots = matmul(mine, tl.trans(theirs), None, PRECISION)
            scores, slope = scores_of(dots, scale, softcap, FOLDED)
            if not WHOLE:
                # A query that does not exist has no weights, and a key's own rows are its alone.
                seen = (
                    True if second is not None and bias is None else here[:, None] & there[None, :]
                )
                scores = _masked(
                    scores, at_queries, at_keys, seen, shift,
                    window, origin + first_tokens,
                    bias, batch * bias_batch + head * bias_head, bias_row, bias_column, CAUSAL,
                )  # fmt: skip
            if second is not None:
                peak, rest, shared = softmax_state(lse, delta, at_queries, live_queries)
            weights, kept = exp_less(scores, peak, rest, scale, FOLDED), 1.0
            if dropout_keys is not None:
                row_keys = tl.load(
                    dropout_keys + query_row + at_queries, mask=live_queries, other=0
                )
                kept = dropout_multipliers(row_keys, at_keys, threshold, keep_scale)
            grad_weights = matmul(my_pair, tl.trans(their_pair), None, PRECISION) * kept
            grad_scores = narrow(weights * (grad_weights - shared) * slope, theirs.dtype)
            first_total = matmul(grad_scores, theirs, first_total, PRECISION)
            if second is not None:
                second_total = matmul(
                    narrow(weights * kept, theirs.dtype), their_pair, second_total, PRECISION
                )
    if second is not None and padding is not None:  # without a mask, its rows have gathered numbers
        first_total = tl.where(here[:, None], first_total, 0.0)
        second_total = tl.where(here[:, None], second_total, 0.0)
    targets = target + tl.arange(0, OWNED)
    store_vectors(first, targets, live, first_total * scale, DIM)
    if second is not None:
        store_vectors(second, targets, live, second_total, WIDTH)


@triton.jit(do_not_specialize=["count"])
def row_dots(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, count: tl.int64,
    WIDTH: tl.constexpr, WIDTH_PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    left = load_vectors(a, rows * WIDTH, rows < count, WIDTH, WIDTH_PADDED).to(tl.float32)
    right = load_vectors(b, rows * WIDTH, rows < count, WIDTH, WIDTH_PADDED).to(tl.float32)
    tl.store(out + rows, tl.sum(left * right, 1), mask=rows < count)
