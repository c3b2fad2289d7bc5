"""Which tile of a grouped GEMM a program computes, and the loop that computes it."""

import triton
import triton.language as tl

from moe_layers.kernels.triton_backend.device.primitives import dot

_BAND = tl.constexpr(8)


@triton.jit
def swizzle(program: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tile's row and column. Programs that run together form a patch, _BAND tiles high, and
    so find both their rows and their weights in the L2 cache.
    """
    band = program // (_BAND * across)
    top, within = band * _BAND, program - band * _BAND * across
    height = tl.minimum(down - top, _BAND)
    return top + within % height, within // height


@triton.jit
def row_tile_ends(offsets: tl.tensor, E: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:
    """For each expert, the number of row tiles up to and including its own."""
    experts = tl.arange(0, triton.next_power_of_2(E))
    starts = tl.load(offsets + experts, mask=experts < E, other=0)
    ends = tl.load(offsets + experts + 1, mask=experts < E, other=0)
    return tl.cumsum(tl.cdiv(ends - starts, BLOCK_M), 0)


@triton.jit
def find_rows(
    offsets: tl.tensor, tile_ends: tl.tensor, tile: tl.tensor, E: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The expert, first row and end of a row tile. A spare tile gets an empty range."""
    before = tile_ends <= tile
    expert = tl.minimum(tl.sum(before.to(tl.int32)), E)
    first = tl.load(offsets + expert) + (tile - tl.max(tl.where(before, tile_ends, 0))) * BLOCK_M
    return expert, first, tl.load(offsets + expert + 1, mask=expert < E, other=0)


@triton.jit
def tile_rows(
    first: tl.tensor, end: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Rows past the end repeat the last one, so that only stores need the mask."""
    rows = first + tl.arange(0, BLOCK_M)
    return tl.minimum(rows, end - 1).to(tl.int64), rows < end


@triton.jit
def within(indices: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A mask that the compiler drops when the blocks fit exactly."""
    return tl.full(indices.shape, 1, tl.int1) if SIZE % BLOCK == 0 else indices < SIZE


@triton.jit
def matmul(
    rows: tl.tensor, columns: tl.tensor, live_columns: tl.tensor, DEPTH: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The tile whose rows and columns start at these pointers."""
    depth = tl.arange(0, BLOCK_K)
    left = rows[:, None] + depth[None, :]
    right = columns[None, :] + depth.to(tl.int64)[:, None] * DEPTH_STRIDE
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for done in range(0, DEPTH, BLOCK_K):
        live = within(done + depth, DEPTH, BLOCK_K)
        a = tl.load(left, mask=live[None, :], other=0.0)
        b = tl.load(right, mask=live[:, None] & live_columns[None, :], other=0.0)
        total = dot(a, b, total, PRECISION)
        left += BLOCK_K
        right += BLOCK_K * DEPTH_STRIDE
    return total


@triton.jit
def column_slices(tile: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """A tile, left to right, in slices of at most WIDTH columns.

    An epilogue that takes one slice at a time needs few registers beside the accumulator.
    """
    if tile.shape[1] <= WIDTH:
        slices = (tile,)
    else:
        halves = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        slices = column_slices(left, WIDTH) + column_slices(right, WIDTH)
    return slices
