"""Calls `csrc/attention.cpp`. Shapes are as in `kernels/ops/attention.py`."""

import torch
from torch import Tensor

from moe_layers.kernels import dropout
from moe_layers.kernels.cpp_backend.call import DTYPES, address, call, require
from moe_layers.kernels.ops.attention import Upstream, Work
from moe_layers.kernels.plans.schedule import Schedule


def prepare(device: torch.device) -> None:
    require("attention", device)


def _strided(tensor: Tensor | None) -> tuple[int, ...]:
    """The fields of `Strided`."""
    return (0,) * 5 if tensor is None else (address(tensor), *tensor.stride())


def _run(function: str, work: Work, plan: Schedule, *rest: Tensor | None) -> None:
    """The arguments up to `rest` are the fields of `Problem`."""
    _, heads, queries, dim = work.q.shape
    call(
        "attention", function,
        torch.get_num_threads(), DTYPES.index(work.q.dtype), heads, heads // work.k.shape[1],
        queries, work.k.shape[2], dim, work.block, work.causal, len(plan.tasks),
        dropout.threshold(work.dropout), 1 / (1 - work.dropout), float(work.scale),
        *_strided(work.q), *_strided(work.k), *_strided(work.v), *_strided(work.bias),
        work.padding, work.keys, plan.tasks, plan.blocks,
        *rest,
    )  # fmt: skip


def forward(work: Work, plan: Schedule, out: Tensor, lse: Tensor) -> None:
    _run("attention_forward", work, plan, out, lse)


def backward(
    work: Work, plan: Schedule, upstream: Upstream, first: Tensor, second: Tensor | None
) -> None:
    _run("attention_backward", work, plan, *upstream, first, second)
