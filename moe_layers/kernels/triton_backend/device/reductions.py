"""Sums over the rows of a `Plan`. Each result has one writer, so they are deterministic."""

import triton
import triton.language as tl

from moe_layers.kernels.triton_backend.device.primitives import store
from moe_layers.kernels.triton_backend.device.tiling import within


@triton.jit(do_not_specialize=["num_tokens"])
def combine(
    per_row: tl.tensor, rows: tl.tensor, out: tl.tensor, num_tokens: tl.int32,
    D: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """out[token] = the sum of its rows."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    live_tokens, live_columns = tokens < num_tokens, within(columns, D, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for choice in range(K):
        row = tl.load(rows + tokens * K + choice, mask=live_tokens, other=-1).to(tl.int64)[:, None]
        part = tl.load(
            per_row + row * D + columns[None, :], mask=(row >= 0) & live_columns, other=0.0
        )
        total += part.to(tl.float32)
    store(out + tokens[:, None] * D + columns[None, :], total, live_tokens[:, None] & live_columns)


@triton.jit(do_not_specialize=["num_tokens"])
def spread(
    x: tl.tensor, rows: tl.tensor, per_row: tl.tensor, num_tokens: tl.int32,
    D: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Each of a token's rows = x[token]. It is the transpose of `combine`."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    live_tokens, live_columns = tokens < num_tokens, within(columns, D, BLOCK_N)[None, :]
    tile = tl.load(
        x + tokens[:, None] * D + columns[None, :], mask=live_tokens[:, None] & live_columns
    )
    for choice in range(K):
        row = tl.load(rows + tokens * K + choice, mask=live_tokens, other=-1).to(tl.int64)[:, None]
        tl.store(per_row + row * D + columns[None, :], tile, mask=(row >= 0) & live_columns)


@triton.jit(do_not_specialize=["num_choices"])
def score_gradient(
    parts: tl.tensor, rows: tl.tensor, out: tl.tensor, num_choices: tl.int32,
    PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out[choice] = the sum of its row's parts, and 0 without a row."""
    choices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + choices, mask=choices < num_choices, other=-1).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in range(PARTS):
        total += tl.load(parts + row * PARTS + part, mask=row >= 0, other=0.0)
    tl.store(out + choices, total, mask=choices < num_choices)


@triton.jit
def bias_gradient(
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
        part = tl.load(per_row + rows * WIDTH + columns[None, :], mask=live, other=0.0)
        total += part.to(tl.float32)
    store(out + expert.to(tl.int64) * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)
