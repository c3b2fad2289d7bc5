"""Tile sizes of the experts' kernels.

They fit the 99 KiB of shared memory of the smallest supported cards and spill no registers, which
the tests check by compiling them. They have not been tuned on a GPU.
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


_HALF = {
    "project_in": Tiles(128, 128, 64, 8, 3),
    "project_out": Tiles(128, 128, 64, 8, 3),
    "pull_back": Tiles(128, 64, 64, 8, 3),
    "sum_outer_products": Tiles(128, 128, 32, 8, 4),
}
_FP32 = Tiles(64, 64, 16, 8, 3)


def tiles_for(kernel: str, dtype: torch.dtype) -> Tiles:
    return _FP32 if dtype == torch.float32 else _HALF[kernel]
