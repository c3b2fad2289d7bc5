"""The experts' grouped GEMMs. Shapes are as in `kernels/ops/experts.py`.

A program computes one tile of a result: BLOCK_M rows of one expert by BLOCK_N columns. Offsets of
rows are 64-bit. `choices` gives each row's place among the [T, K] choices, and so its token.
"""

import triton
import triton.language as tl

from moe_layers.kernels.triton_backend.device.primitives import (
    activate,
    dot,
    dropout_multipliers,
    linear_half,
    store,
)
from moe_layers.kernels.triton_backend.device.tiling import (
    column_slices,
    find_rows,
    matmul,
    row_tile_ends,
    swizzle,
    tile_rows,
    within,
)


@triton.jit(do_not_specialize=["keep", "threshold"])
def project_in(
    x: tl.tensor, w_in: tl.tensor, b_in: tl.tensor, scores: tl.tensor, choices: tl.tensor,
    offsets: tl.tensor, keys: tl.tensor, pre: tl.tensor, activations: tl.tensor, keep: tl.int32,
    threshold: tl.int32, keep_scale: tl.float32,
    D: tl.constexpr, H: tl.constexpr, E: tl.constexpr, K: tl.constexpr, FUNCTION: tl.constexpr,
    GATED: tl.constexpr, CLAMP: tl.constexpr, OFFSET: tl.constexpr, SIGMOID_SLOPE: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Gathers tokens as it loads them; stores activation x dropout x score, and `pre` to `keep`."""
    PARTS: tl.constexpr = 2 if GATED else 1
    UNITS: tl.constexpr = BLOCK_N // PARTS
    across = tl.cdiv(H, UNITS)
    tile, column = swizzle(tl.program_id(0), tl.num_programs(0) // across, across)
    expert, first, end = find_rows(offsets, row_tile_ends(offsets, E, BLOCK_M), tile, E, BLOCK_M)
    if first >= end:
        return
    rows, _ = tile_rows(first, end, BLOCK_M)
    # A gate column and the column that it gates are neighbours, and so land in one thread.
    lanes = tl.arange(0, BLOCK_N)
    lane_units = column * UNITS + lanes // PARTS
    live_lanes = within(lane_units, H, UNITS)
    projections = (expert.to(tl.int64) * PARTS + lanes % PARTS) * H + lane_units
    sources = x + (tl.load(choices + rows) // K).to(tl.int64) * D
    total = matmul(sources, w_in + projections * D, live_lanes, D, 1, BLOCK_K, PRECISION)
    if b_in is not None:
        total += tl.load(b_in + projections, mask=live_lanes, other=0.0).to(tl.float32)[None, :]

    rows, live_rows = tile_rows(first, end, BLOCK_M)
    choice = tl.load(choices + rows)[:, None]
    score = tl.load(scores + choice)
    parts = column_slices(total, 32 * PARTS)
    for part in tl.static_range(len(parts)):
        units = column * UNITS + part * (UNITS // len(parts)) + tl.arange(0, UNITS // len(parts))
        live = live_rows[:, None] & within(units, H, UNITS)[None, :]
        if GATED:
            gate, up = tl.split(tl.reshape(parts[part], (BLOCK_M, UNITS // len(parts), 2)))
        else:
            gate, up = parts[part], 1.0
        kept = pre + rows[:, None] * (PARTS * H) + units[None, :]
        store(kept, gate, live & (keep != 0))
        if GATED:
            store(kept + H, up, live & (keep != 0))
            up = linear_half(up, CLAMP, OFFSET)
        value, _slope = activate(gate, FUNCTION, CLAMP, SIGMOID_SLOPE)
        value *= up * score
        if keys is not None:
            value *= dropout_multipliers(
                tl.load(keys + choice), units[None, :], threshold, keep_scale
            )
        store(activations + rows[:, None] * H + units[None, :], value, live)


@triton.jit
def _store_rows(
    out: tl.tensor, total: tl.tensor, first: tl.tensor, end: tl.tensor, column: tl.tensor,
    D: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    rows, live_rows = tile_rows(first, end, total.shape[0])
    parts = column_slices(total, 64)
    for part in tl.static_range(len(parts)):
        columns = column * BLOCK_N + part * 64 + tl.arange(0, BLOCK_N // len(parts))
        live = live_rows[:, None] & within(columns, D, BLOCK_N)[None, :]
        store(out + rows[:, None] * D + columns[None, :], parts[part], live)


@triton.jit
def project_out(
    source: tl.tensor, weights: tl.tensor, offsets: tl.tensor, out: tl.tensor,
    D: tl.constexpr, DEPTH: tl.constexpr, TRANSPOSED: tl.constexpr, E: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """out[row] = source[row] @ the expert's [DEPTH, D] matrix, which may be stored TRANSPOSED."""
    across = tl.cdiv(D, BLOCK_N)
    tile, column = swizzle(tl.program_id(0), tl.num_programs(0) // across, across)
    expert, first, end = find_rows(offsets, row_tile_ends(offsets, E, BLOCK_M), tile, E, BLOCK_M)
    if first >= end:
        return
    rows, _ = tile_rows(first, end, BLOCK_M)
    columns = column * BLOCK_N + tl.arange(0, BLOCK_N)
    matrix = weights + expert.to(tl.int64) * D * DEPTH
    matrix += columns.to(tl.int64) * (DEPTH if TRANSPOSED else 1)
    total = matmul(
        source + rows * DEPTH, matrix, within(columns, D, BLOCK_N),
        DEPTH, 1 if TRANSPOSED else D, BLOCK_K, PRECISION,
    )  # fmt: skip
    _store_rows(out, total, first, end, column, D, BLOCK_N)


@triton.jit(do_not_specialize=["num_rows"])
def project_out_persistent(
    source: tl.tensor, weights: tl.tensor, offsets: tl.tensor, out: tl.tensor, num_rows: tl.int32,
    D: tl.constexpr, DEPTH: tl.constexpr, TRANSPOSED: tl.constexpr, E: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """`project_out` with TMA loads and a program per SM, which loads a tile during the epilogue of
    the one before.

    A load may run on into the next expert's rows or columns, whose results are not stored. It must
    not run on along the depth, so BLOCK_K divides DEPTH.
    """
    tl.static_assert(DEPTH % BLOCK_K == 0)
    left = tl.make_tensor_descriptor(source, [num_rows, DEPTH], [DEPTH, 1], [BLOCK_M, BLOCK_K])
    if TRANSPOSED:
        right = tl.make_tensor_descriptor(weights, [E * D, DEPTH], [DEPTH, 1], [BLOCK_N, BLOCK_K])
    else:
        right = tl.make_tensor_descriptor(weights, [E * DEPTH, D], [D, 1], [BLOCK_K, BLOCK_N])
    tile_ends = row_tile_ends(offsets, E, BLOCK_M)
    down, across = tl.max(tile_ends), tl.cdiv(D, BLOCK_N)
    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        tile, column = swizzle(index, down, across)
        expert, first, end = find_rows(offsets, tile_ends, tile, E, BLOCK_M)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for done in range(0, DEPTH, BLOCK_K):
            a = left.load([first, done])
            if TRANSPOSED:
                b = right.load([expert * D + column * BLOCK_N, done]).T
            else:
                b = right.load([expert * DEPTH + done, column * BLOCK_N])
            total = dot(a, b, total, PRECISION)
        _store_rows(out, total, first, end, column, D, BLOCK_N)


@triton.jit(do_not_specialize=["threshold"])
def activation_gradient(
    grad: tl.tensor, w_out: tl.tensor, pre: tl.tensor, scores: tl.tensor, choices: tl.tensor,
    offsets: tl.tensor, keys: tl.tensor, grad_pre: tl.tensor, activations: tl.tensor,
    score_parts: tl.tensor, threshold: tl.int32, keep_scale: tl.float32,
    D: tl.constexpr, H: tl.constexpr, E: tl.constexpr, K: tl.constexpr, FUNCTION: tl.constexpr,
    GATED: tl.constexpr, CLAMP: tl.constexpr, OFFSET: tl.constexpr, SIGMOID_SLOPE: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """With G = grad[token] @ w_out, a score's gradient is G . activation, here tile by tile."""
    across = tl.cdiv(H, BLOCK_N)
    tile, column = swizzle(tl.program_id(0), tl.num_programs(0) // across, across)
    expert, first, end = find_rows(offsets, row_tile_ends(offsets, E, BLOCK_M), tile, E, BLOCK_M)
    if first >= end:
        return
    rows, _ = tile_rows(first, end, BLOCK_M)
    columns = column * BLOCK_N + tl.arange(0, BLOCK_N)
    sources = grad + (tl.load(choices + rows) // K).to(tl.int64) * D
    matrix = w_out + expert.to(tl.int64) * D * H + columns
    total = matmul(sources, matrix, within(columns, H, BLOCK_N), D, H, BLOCK_K, PRECISION)

    rows, live_rows = tile_rows(first, end, BLOCK_M)
    choice = tl.load(choices + rows)[:, None]
    score, grad_score = tl.load(scores + choice), tl.zeros((BLOCK_M,), tl.float32)
    parts = column_slices(total, 32)
    for part in tl.static_range(len(parts)):
        units = column * BLOCK_N + part * 32 + tl.arange(0, BLOCK_N // len(parts))
        live = live_rows[:, None] & within(units, H, BLOCK_N)[None, :]
        at = rows[:, None] * (2 * H if GATED else H) + units[None, :]
        gate = tl.load(pre + at, mask=live, other=0.0).to(tl.float32)
        value, slope = activate(gate, FUNCTION, CLAMP, SIGMOID_SLOPE)
        if keys is not None:
            kept = dropout_multipliers(
                tl.load(keys + choice), units[None, :], threshold, keep_scale
            )
            value, slope = value * kept, slope * kept
        if GATED:
            if CLAMP is None:  # storing first frees registers
                store(grad_pre + at + H, parts[part] * score * value, live)
            up = tl.load(pre + at + H, mask=live, other=0.0).to(tl.float32)
            if CLAMP is not None:
                passed = tl.where(tl.abs(up) > CLAMP, 0.0, value)
                store(grad_pre + at + H, parts[part] * score * passed, live)
            up = linear_half(up, CLAMP, OFFSET)
            value, slope = value * up, slope * up
        store(grad_pre + at, parts[part] * score * slope, live)
        store(activations + rows[:, None] * H + units[None, :], value * score, live)
        grad_score += tl.sum(parts[part] * value, 1)
    tl.store(score_parts + rows * across + column, grad_score, mask=live_rows)


@triton.jit(do_not_specialize=["add"])
def weight_gradient(
    left: tl.tensor, right: tl.tensor, choices: tl.tensor, offsets: tl.tensor, out: tl.tensor,
    add: tl.int32, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr,
    GATHER_LEFT: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """out[expert] = left.T @ right over its rows, or += with `add`.

    One side has a row for each token, and the other for each choice.
    """
    down, across = tl.cdiv(HEIGHT, BLOCK_M), tl.cdiv(WIDTH, BLOCK_N)
    expert = tl.program_id(0) // (down * across)
    tile, column = swizzle(tl.program_id(0) % (down * across), down, across)
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    if (start == end) & (add != 0):
        return
    i, j = tile * BLOCK_M + tl.arange(0, BLOCK_M), column * BLOCK_N + tl.arange(0, BLOCK_N)
    live_i, live_j = within(i, HEIGHT, BLOCK_M)[:, None], within(j, WIDTH, BLOCK_N)[None, :]
    total, depth = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.arange(0, BLOCK_K)
    # The indices are loaded a step ahead. Loaded in their own step, they would take half of the
    # pipeline's stages away from the operands.
    choice = tl.load(choices + start + depth, mask=start + depth < end, other=0)
    for first in range(start, end, BLOCK_K):
        rows, tokens = first + depth, choice // K
        choice = tl.load(choices + rows + BLOCK_K, mask=rows + BLOCK_K < end, other=0)
        left_rows = (tokens if GATHER_LEFT else rows).to(tl.int64)[None, :]
        right_rows = (rows if GATHER_LEFT else tokens).to(tl.int64)[:, None]
        live = rows < end
        a = tl.load(left + left_rows * HEIGHT + i[:, None], mask=live_i & live[None, :], other=0.0)
        b = tl.load(right + right_rows * WIDTH + j[None, :], mask=live[:, None] & live_j, other=0.0)
        total = dot(a, b, total, PRECISION)

    lines = out + (expert.to(tl.int64) * HEIGHT + i[:, None]) * WIDTH
    parts = column_slices(total, 64)
    for part in tl.static_range(len(parts)):
        columns = column * BLOCK_N + part * 64 + tl.arange(0, BLOCK_N // len(parts))[None, :]
        inside = live_i & within(columns, WIDTH, BLOCK_N)
        before = tl.load(lines + columns, mask=inside & (add != 0), other=0.0)
        store(lines + columns, parts[part] + before.to(tl.float32), inside)
