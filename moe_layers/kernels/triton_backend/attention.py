"""Launches the attention's kernels. Shapes are as in `kernels/attention.py`."""

from typing import Any

from torch import Tensor
from triton import next_power_of_2

from moe_layers.attention.schedule import Schedule
from moe_layers.kernels import dropout
from moe_layers.kernels.attention import Upstream, Work
from moe_layers.kernels.triton_backend import attention_kernels as kernels
from moe_layers.kernels.triton_backend.launch import dot_precision, on_device_of, require

prepare = require


def _tiles(work: Work, padded_dim: int, backward: bool) -> dict[str, int]:
    """They fit 99 KiB of shared memory, which the tests check. None has been tuned on a GPU."""
    row_bytes = padded_dim * work.q.element_size()
    owned = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    visited = 64 if row_bytes <= 128 and not backward else 32 if row_bytes <= 256 else 16
    return {
        "OWNED": min(owned, work.block),
        "VISITED": min(visited, work.block),
        "num_warps": 8 if work.q.element_size() == 4 or row_bytes > 256 else 4,
        "num_stages": 3 if row_bytes <= 128 else 2,
        "maxnreg": 255,
    }


def _launch(kernel: Any, work: Work, plan: Schedule, *rest: Tensor | None) -> None:
    q, k, v, bias = work.q, work.k, work.v, work.bias
    _, heads, queries, dim = q.shape
    padded_dim = max(next_power_of_2(dim), 16)
    tiles = _tiles(work, padded_dim, kernel is kernels.attend_backward)
    with on_device_of(q):
        kernel[(len(plan.tasks) * (work.block // tiles["OWNED"]),)](
            q, *q.stride()[:3], k, *k.stride()[:3], v, *v.stride()[:3],
            bias, *((0,) * 4 if bias is None else bias.stride()),
            work.padding, work.keys, plan.tasks, plan.blocks,
            heads, heads // k.shape[1], queries, k.shape[2],
            work.scale, dropout.threshold(work.dropout), 1 / (1 - work.dropout), *rest,
            DIM=dim, DIM_PADDED=padded_dim, BLOCK=work.block, CAUSAL=work.causal,
            PRECISION=dot_precision(q.dtype), **tiles,
        )  # fmt: skip


def forward(work: Work, plan: Schedule, out: Tensor, lse: Tensor) -> None:
    _launch(kernels.attend, work, plan, out, lse)


def backward(
    work: Work, plan: Schedule, upstream: Upstream, first: Tensor, second: Tensor | None
) -> None:
    _launch(kernels.attend_backward, work, plan, *upstream, first, second)
