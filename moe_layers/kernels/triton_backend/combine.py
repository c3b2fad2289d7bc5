"""Launches the exchange's copies and sums. Shapes are as in `kernels/ops/combine.py`."""

from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from moe_layers.kernels.triton_backend.device import reductions
from moe_layers.kernels.triton_backend.launch import aligned, on_device_of, require

_TILE, _MOST_COLUMNS, _FEWEST_COLUMNS = 2048, 128, 16

prepare = require


def _launch(kernel: Any, source: Tensor, slots: Tensor, rows: int) -> Tensor:
    (tokens, per_token), width = slots.shape, source.shape[1]
    columns = min(max(next_power_of_2(width), _FEWEST_COLUMNS), _MOST_COLUMNS)
    out, height = source.new_empty(rows, width), _TILE // columns
    with on_device_of(source):
        kernel[(cdiv(tokens, height), cdiv(width, columns))](
            aligned(source), aligned(slots), out, tokens,
            D=width, K=per_token, BLOCK_M=height, BLOCK_N=columns,
        )  # fmt: skip
    return out


def spread(x: Tensor, slots: Tensor, rows: int) -> Tensor:
    return _launch(reductions.spread, x, slots, rows)


def combine(per_row: Tensor, slots: Tensor) -> Tensor:
    return _launch(reductions.combine, per_row, slots, len(slots))
