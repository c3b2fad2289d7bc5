"""The experts' kernels. Shapes are as in `kernels/experts.py`.

A program owns one tile of a result: BLOCK_M rows of one expert by BLOCK_N columns. Offsets of rows
are 64-bit.
"""

import triton
import triton.language as tl

from moe_layers.kernels.triton_backend.primitives import activate, dot, dropout_multipliers, store

_BAND = tl.constexpr(8)


@triton.jit
def _place(program: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tile's row and column. Programs that run together form a patch, _BAND tiles high, and
    so find both their rows and their weights in the L2 cache.
    """
    top, within = program // (_BAND * across) * _BAND, program % (_BAND * across)
    height = tl.minimum(down - top, _BAND)
    return top + within % height, within // height


@triton.jit
def _find_rows(
    offsets: tl.tensor,
    tile: tl.tensor,
    E: tl.constexpr,
    E_PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert, first row and end of a row tile. A spare tile gets an empty range."""
    experts = tl.arange(0, E_PADDED)
    starts = tl.load(offsets + experts, mask=experts < E, other=0)
    ends = tl.load(offsets + experts + 1, mask=experts < E, other=0)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    place = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (place >= 0) & (place < tiles)
    expert = tl.sum(tl.where(mine, experts, 0))
    first = tl.sum(tl.where(mine, starts + place * BLOCK_M, 0))
    return expert.to(tl.int64), first, tl.sum(tl.where(mine, ends, 0))


@triton.jit
def _tile_rows(
    first: tl.tensor, end: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Rows past the end repeat the last one, so that only stores need the mask."""
    rows = first + tl.arange(0, BLOCK_M)
    return tl.minimum(rows, end - 1).to(tl.int64), rows < end


@triton.jit
def _within(indices: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A mask that the compiler drops when the blocks fit exactly."""
    return tl.full(indices.shape, 1, tl.int1) if SIZE % BLOCK == 0 else indices < SIZE


@triton.jit
def _product(
    rows: tl.tensor, columns: tl.tensor, live_columns: tl.tensor, DEPTH: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The tile whose rows and columns start at these pointers."""
    depth = tl.arange(0, BLOCK_K)
    left = rows[:, None] + depth[None, :]
    right = columns[None, :] + depth.to(tl.int64)[:, None] * DEPTH_STRIDE
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for done in range(0, DEPTH, BLOCK_K):
        live = _within(done + depth, DEPTH, BLOCK_K)
        a = tl.load(left, mask=live[None, :], other=0.0)
        b = tl.load(right, mask=live[:, None] & live_columns[None, :], other=0.0)
        total = dot(a, b, total, PRECISION)
        left += BLOCK_K
        right += BLOCK_K * DEPTH_STRIDE
    return total


@triton.jit(do_not_specialize=["threshold"])
def project_in(
    x: tl.tensor, w_in: tl.tensor, b_in: tl.tensor, scores: tl.tensor, tokens: tl.tensor,
    offsets: tl.tensor, keys: tl.tensor, pre: tl.tensor, activations: tl.tensor,
    threshold: tl.int32, keep_scale: tl.float32,
    D: tl.constexpr, H: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr,
    E: tl.constexpr, E_PADDED: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Gathers tokens as it loads them; stores `pre`, and activation x dropout x score."""
    PARTS: tl.constexpr = 2 if GATED else 1
    UNITS: tl.constexpr = BLOCK_N // PARTS
    across = tl.cdiv(H, UNITS)
    tile, column = _place(tl.program_id(0), tl.num_programs(0) // across, across)
    expert, first, end = _find_rows(offsets, tile, E, E_PADDED, BLOCK_M)
    if first >= end:
        return
    rows, live_rows = _tile_rows(first, end, BLOCK_M)
    first_unit = column * UNITS
    # A gate column and the column that it gates are neighbours, and so land in one thread.
    lanes = tl.arange(0, BLOCK_N)
    live_lanes = _within(first_unit + lanes // PARTS, H, UNITS)
    projections = (expert * PARTS + lanes % PARTS) * H + first_unit + lanes // PARTS
    sources = x + tl.load(tokens + rows).to(tl.int64) * D
    total = _product(sources, w_in + projections * D, live_lanes, D, 1, BLOCK_K, PRECISION)
    if b_in is not None:
        total += tl.load(b_in + projections, mask=live_lanes, other=0.0).to(tl.float32)[None, :]

    units = first_unit + tl.arange(0, UNITS)
    live = live_rows[:, None] & _within(units, H, UNITS)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, (BLOCK_M, UNITS, 2)))
    else:
        gate, up = total, 1.0
    if pre is not None:
        kept = pre + rows[:, None] * (PARTS * H) + units[None, :]
        store(kept, gate, live)
        if GATED:
            store(kept + H, up, live)
    value, _ = activate(gate, FUNCTION)
    value *= up * tl.load(scores + rows)[:, None]
    if keys is not None:
        value *= dropout_multipliers(
            tl.load(keys + rows)[:, None], units[None, :], threshold, keep_scale
        )
    store(activations + rows[:, None] * H + units[None, :], value, live)


@triton.jit
def project_out(
    source: tl.tensor, weights: tl.tensor, offsets: tl.tensor, out: tl.tensor,
    D: tl.constexpr, DEPTH: tl.constexpr, DEPTH_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    E: tl.constexpr, E_PADDED: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """out[row] = source[row] @ the expert's [DEPTH, D] matrix."""
    across = tl.cdiv(D, BLOCK_N)
    tile, column = _place(tl.program_id(0), tl.num_programs(0) // across, across)
    expert, first, end = _find_rows(offsets, tile, E, E_PADDED, BLOCK_M)
    if first >= end:
        return
    rows, live_rows = _tile_rows(first, end, BLOCK_M)
    columns = column * BLOCK_N + tl.arange(0, BLOCK_N)
    live_columns = _within(columns, D, BLOCK_N)
    matrix = weights + expert * D * DEPTH + columns.to(tl.int64) * COLUMN_STRIDE
    total = _product(
        source + rows * DEPTH, matrix, live_columns, DEPTH, DEPTH_STRIDE, BLOCK_K, PRECISION
    )
    store(
        out + rows[:, None] * D + columns[None, :],
        total,
        live_rows[:, None] & live_columns[None, :],
    )


@triton.jit(do_not_specialize=["num_tokens"])
def combine(
    per_row: tl.tensor, rows: tl.tensor, out: tl.tensor, num_tokens: tl.int32,
    D: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Each token gathers and sums its rows. Without atomics, the bits repeat."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    live_tokens, live_columns = tokens < num_tokens, _within(columns, D, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for choice in range(K):
        row = tl.load(rows + tokens * K + choice, mask=live_tokens, other=-1).to(tl.int64)[:, None]
        part = tl.load(
            per_row + row * D + columns[None, :], mask=(row >= 0) & live_columns, other=0.0
        )
        total += part.to(tl.float32)
    store(out + tokens[:, None] * D + columns[None, :], total, live_tokens[:, None] & live_columns)


@triton.jit(do_not_specialize=["threshold"])
def pull_back(
    grad: tl.tensor, w_out: tl.tensor, pre: tl.tensor, scores: tl.tensor, tokens: tl.tensor,
    offsets: tl.tensor, keys: tl.tensor, grad_pre: tl.tensor, activations: tl.tensor,
    score_parts: tl.tensor, threshold: tl.int32, keep_scale: tl.float32,
    D: tl.constexpr, H: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr,
    E: tl.constexpr, E_PADDED: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """With G = grad[token] @ w_out, a score's gradient is G . activation, here tile by tile."""
    across = tl.cdiv(H, BLOCK_N)
    tile, column = _place(tl.program_id(0), tl.num_programs(0) // across, across)
    expert, first, end = _find_rows(offsets, tile, E, E_PADDED, BLOCK_M)
    if first >= end:
        return
    rows, live_rows = _tile_rows(first, end, BLOCK_M)
    units = column * BLOCK_N + tl.arange(0, BLOCK_N)
    live_units = _within(units, H, BLOCK_N)
    sources = grad + tl.load(tokens + rows).to(tl.int64) * D
    pulled = _product(sources, w_out + expert * D * H + units, live_units, D, H, BLOCK_K, PRECISION)

    live = live_rows[:, None] & live_units[None, :]
    at = rows[:, None] * (2 * H if GATED else H) + units[None, :]
    score = tl.load(scores + rows)[:, None]
    value, slope = activate(tl.load(pre + at, mask=live, other=0.0).to(tl.float32), FUNCTION)
    if keys is not None:
        kept = dropout_multipliers(
            tl.load(keys + rows)[:, None], units[None, :], threshold, keep_scale
        )
        value, slope = value * kept, slope * kept
    if GATED:
        store(grad_pre + at + H, pulled * score * value, live)
        up = tl.load(pre + at + H, mask=live, other=0.0).to(tl.float32)
        value, slope = value * up, slope * up
    store(grad_pre + at, pulled * score * slope, live)
    store(activations + rows[:, None] * H + units[None, :], value * score, live)
    part = score_parts + rows * across + column
    tl.store(part, tl.sum(pulled * value, 1), mask=live_rows)


@triton.jit
def sum_outer_products(
    left: tl.tensor, right: tl.tensor, tokens: tl.tensor, offsets: tl.tensor, out: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GATHER_LEFT: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """out[expert] = left.T @ right over its rows. One side is per token, the other per row."""
    down, across = tl.cdiv(HEIGHT, BLOCK_M), tl.cdiv(WIDTH, BLOCK_N)
    expert = tl.program_id(0) // (down * across)
    tile, column = _place(tl.program_id(0) % (down * across), down, across)
    i, j = tile * BLOCK_M + tl.arange(0, BLOCK_M), column * BLOCK_N + tl.arange(0, BLOCK_N)
    live_i, live_j = _within(i, HEIGHT, BLOCK_M)[:, None], _within(j, WIDTH, BLOCK_N)[None, :]
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, end, BLOCK_K):
        rows = first + tl.arange(0, BLOCK_K)
        live = rows < end
        gathered = tl.load(tokens + rows, mask=live, other=0)
        left_rows = (gathered if GATHER_LEFT else rows).to(tl.int64)
        right_rows = (rows if GATHER_LEFT else gathered).to(tl.int64)
        a = tl.load(
            left + left_rows[None, :] * HEIGHT + i[:, None], mask=live_i & live[None, :], other=0.0
        )
        b = tl.load(
            right + right_rows[:, None] * WIDTH + j[None, :], mask=live[:, None] & live_j, other=0.0
        )
        total = dot(a, b, total, PRECISION)
    store(
        out + (expert.to(tl.int64) * HEIGHT + i[:, None]) * WIDTH + j[None, :],
        total,
        live_i & live_j,
    )


@triton.jit
def sum_rows(
    per_row: tl.tensor, offsets: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """out[expert] = the sum of its rows."""
    expert = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, end, BLOCK_M):
        rows = (first + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        live = (rows < end) & (columns < WIDTH)[None, :]
        total += tl.load(per_row + rows * WIDTH + columns[None, :], mask=live, other=0.0).to(
            tl.float32
        )
    store(out + expert.to(tl.int64) * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)
