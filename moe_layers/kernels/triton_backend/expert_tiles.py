"""Tile sizes of the experts' kernels, by card and shape. The first that suits is the default.

The tests compile each, and check that it fits its card, and that a default spills no registers.
None has been timed on a GPU.
"""

from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int
    # Left to itself, the assembler spills a few registers to fit one more block on a core.
    maxnreg: int = 255


_SQUARE, _NARROW = Tiles(128, 128, 64, 8, 3), Tiles(128, 64, 64, 8, 3)
_WIDE, _DEEP = Tiles(128, 256, 64, 8, 3), Tiles(128, 128, 64, 8, 4)
_LIGHT, _SHALLOW = Tiles(128, 128, 64, 4, 3), Tiles(128, 128, 32, 8, 4)
# 99 KiB of shared memory: sm_86, sm_89, sm_120, and any card that is not listed.
_SMALL = {
    "project_in": [_SQUARE, _SHALLOW, _NARROW],
    "project_out": [_SQUARE, _LIGHT, _SHALLOW, _NARROW],
    "pull_back": [_NARROW, _SQUARE],
    "sum_outer_products": [_SHALLOW, _SQUARE, _NARROW],
}
_AMPERE = _SMALL | {
    "project_in": [_SQUARE, _WIDE, _DEEP, _NARROW],
    "project_out": [_SQUARE, _WIDE, _LIGHT, _NARROW],
}
# A wide tile feeds wgmma best. It is the default only where no epilogue makes it spill.
_HOPPER = {
    "project_in": [_DEEP, _WIDE, _SQUARE, _NARROW],
    "project_out": [_WIDE, _SQUARE, _LIGHT, _NARROW],
    "pull_back": [_NARROW, _SQUARE, _DEEP, Tiles(64, 128, 64, 4, 4)],
    "sum_outer_products": [_WIDE, _SQUARE, _SHALLOW, _NARROW],
}
_TABLES = {80: _AMPERE, 90: _HOPPER, 100: _HOPPER}
_FP32 = Tiles(64, 64, 16, 8, 3)
# Rows that are not aligned are loaded number by number, with a register for each address.
_UNALIGNED = Tiles(64, 64, 16, 8, 2)
# When decoding, the time goes into reading weights, so there are many small programs.
_FEW_ROWS, _FOR_FEW_ROWS = 16, Tiles(16, 64, 128, 4, 3)


def candidates(
    kernel: str,
    architecture: int,
    dtype: torch.dtype,
    columns: int,
    rows_per_expert: int,
    aligned: bool = True,
) -> list[Tiles]:
    """`aligned` says that 16 divides both of the layer's widths."""
    if not aligned:
        return [_UNALIGNED._replace(BLOCK_N=32) if kernel == "pull_back" else _UNALIGNED]
    if dtype == torch.float32:
        return [_FP32]
    if rows_per_expert <= _FEW_ROWS and kernel in ("project_in", "project_out"):
        return [_FOR_FEW_ROWS]
    listed = _TABLES.get(architecture, _SMALL)[kernel]
    tightest = min(_padded(columns, tiles) for tiles in listed)
    return [tiles for tiles in listed if _padded(columns, tiles) <= 1.15 * tightest]


def _padded(columns: int, tiles: Tiles) -> int:
    return -(-columns // tiles.BLOCK_N) * tiles.BLOCK_N
