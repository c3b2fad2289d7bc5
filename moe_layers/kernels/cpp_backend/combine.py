"""Allocates for, and calls, `csrc/combine.cpp`. Shapes are as in `kernels/ops/combine.py`."""

import torch
from torch import Tensor

from moe_layers.kernels.cpp_backend.call import DTYPES, call, require
from moe_layers.kernels.cpp_backend.memory import fresh, recycled


def prepare(device: torch.device) -> None:
    require("combine", device)


def _run(function: str, per_token: Tensor, per_row: Tensor, slots: Tensor) -> None:
    call(
        "combine", function, torch.get_num_threads(), DTYPES.index(per_row.dtype),
        *slots.shape, *per_row.shape, slots, per_token, per_row,
    )  # fmt: skip


def spread(x: Tensor, slots: Tensor, rows: int) -> Tensor:
    _run("spread", x, per_row := recycled(x, rows, x.shape[1]), slots)
    return per_row


def combine(per_row: Tensor, slots: Tensor) -> Tensor:
    _run("combine", out := fresh(per_row[:1].expand(len(slots), -1)), per_row, slots)
    return out
