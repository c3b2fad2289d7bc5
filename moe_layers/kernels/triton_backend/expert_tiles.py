"""Tile sizes of the experts' kernels, by GPU and shape. The first that suits is the default.

The compile tests hold each default to this: at least 3 operand buffers in flight, no spill inside
the loop, and either two blocks on an SM, so that one's epilogue overlaps the other's loop, or a
tile of 128 x 256, or a persistent loop. None has been timed on a GPU.
"""

from typing import NamedTuple

import torch

from moe_layers.kernels.ops.experts_check import DECODING_ROWS

POINTERS, TMA, GROUPED_MM = "pointers", "tma", "grouped_mm"


class Tiles(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int
    # 128 fits two blocks of 8 warps on an SM. Left to itself, the assembler spills to fit more.
    maxnreg: int = 255
    method: str = POINTERS

    def launch_options(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self._fields if name != "method"}


# Without wgmma, one stage is in registers, and the pipeline has one buffer fewer than stages.
_SHALLOW, _SHALLOW_NARROW = Tiles(128, 128, 32, 8, 4, 128), Tiles(128, 64, 32, 8, 4, 128)
_FOUR_WARPS = Tiles(128, 128, 32, 4, 4)
# 99 KiB of shared memory: sm_86, sm_89, sm_120, and any GPU that is not listed.
_SMALL = {
    "project_in": [_FOUR_WARPS, _SHALLOW, Tiles(128, 128, 64, 8, 4), _SHALLOW_NARROW],
    "project_out": [_FOUR_WARPS, _SHALLOW, Tiles(128, 256, 32, 8, 4), _SHALLOW_NARROW],
    "activation_gradient": [_SHALLOW_NARROW, _FOUR_WARPS, Tiles(128, 128, 64, 8, 4)],
    "weight_gradient": [_FOUR_WARPS, _SHALLOW, Tiles(128, 256, 32, 8, 4), _SHALLOW_NARROW],
}
_AMPERE = {kernel: [*listed, Tiles(128, 256, 64, 8, 4)] for kernel, listed in _SMALL.items()}

_SQUARE, _NARROW = Tiles(128, 128, 64, 8, 3, 128), Tiles(128, 64, 64, 8, 4, 128)
_WIDE, _DEEP = Tiles(128, 256, 64, 8, 4), Tiles(128, 128, 64, 8, 5)
_HOPPER = {
    "project_in": [_SQUARE, _WIDE, _DEEP, _NARROW],
    "project_out": [
        _WIDE,
        _SQUARE,
        Tiles(128, 256, 64, 8, 4, method=TMA),
        Tiles(128, 128, 64, 8, 5, method=TMA),
        Tiles(128, 64, 64, 0, 0, method=GROUPED_MM),  # torch picks its own tiles
        _NARROW,
    ],
    "activation_gradient": [_SQUARE, _WIDE, _DEEP, _NARROW],
    "weight_gradient": [_WIDE, _SQUARE, _DEEP, _NARROW],
}
_TABLES = {80: _AMPERE, 90: _HOPPER, 100: _HOPPER}
_FP32 = Tiles(64, 64, 16, 8, 4, 128)
# Rows that do not start on 16 bytes are loaded number by number, which cannot be pipelined.
_UNALIGNED = Tiles(64, 64, 16, 8, 2, 128)
# When decoding, the time goes into reading weights, so there are many small programs.
_DECODING = Tiles(16, 64, 64, 4, 5)
_MOST_GROUPS = 1023  # of torch's grouped_mm


class Problem(NamedTuple):
    """A grouped GEMM, without its number of rows."""

    kernel: str
    dtype: torch.dtype
    experts: int
    columns: int
    depth: int  # for a weight's gradient, its height
    form: str  # tells apart one kernel's problems of equal sizes


def candidates(problem: Problem, architecture: int, rows: int) -> list[Tiles]:
    """The default first. `architecture` is such as 90."""
    kernel, dtype, experts, columns, depth, _ = problem
    if columns % 8 or depth % 8:
        return [
            _UNALIGNED._replace(BLOCK_M=32, BLOCK_N=32)
            if kernel == "activation_gradient"
            else _UNALIGNED
        ]
    if dtype == torch.float32:
        return [_FP32]
    if rows // experts <= DECODING_ROWS and kernel in ("project_in", "project_out"):
        return [_DECODING]
    possible = {
        POINTERS: True,
        TMA: depth % 64 == 0,
        GROUPED_MM: dtype == torch.bfloat16 and experts <= _MOST_GROUPS,
    }
    listed = [one for one in _TABLES.get(architecture, _SMALL)[kernel] if possible[one.method]]
    padded = {tiles: -(-columns // tiles.BLOCK_N) * tiles.BLOCK_N for tiles in listed}
    suitable = [tiles for tiles in listed if padded[tiles] <= 1.15 * min(padded.values())]
    return sorted(suitable, key=lambda tiles: tiles.method != POINTERS)
