"""Calls `csrc/selected.cpp`. Shapes are as in `kernels/ops/attention/work.py`."""

import functools
from typing import Any

import torch
from torch import Tensor

from moe_layers.kernels.cpp_backend.attention import differentiate, empty, problem, row_dots
from moe_layers.kernels.cpp_backend.call import call, require
from moe_layers.kernels.ops.attention.work import Upstream, Work
from moe_layers.kernels.plans.selection import Selection

__all__ = ["backward", "empty", "forward", "prepare", "row_dots"]


def prepare(device: torch.device) -> None:
    require("selected", device)


def _run(selection: Selection, *fields: Any) -> None:
    sizes = selection.chosen.shape[3], selection.starts.shape[1] - 1
    call("selected", "selected_attention", *fields, *sizes, *selection)


def forward(work: Work, selection: Selection, out: Tensor, lse: Tensor) -> None:
    _run(selection, *problem(work, out, lse))


def backward(
    work: Work, selection: Selection, upstream: Upstream, grad_q: Tensor
) -> tuple[Tensor, Tensor]:
    return differentiate(work, upstream, grad_q, functools.partial(_run, selection))
