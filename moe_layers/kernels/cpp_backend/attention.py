"""Calls `csrc/attention.cpp`. Shapes are as in `kernels/ops/attention/work.py`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_layers.kernels import dropout, select
from moe_layers.kernels.cpp_backend.call import DTYPES, address, call, require
from moe_layers.kernels.cpp_backend.memory import fresh
from moe_layers.kernels.ops.attention.work import PlanFor, Upstream, Work
from moe_layers.kernels.plans.schedule import Schedule

empty, row_dots = fresh, select.load("torch", "attention").row_dots


def prepare(device: torch.device) -> None:
    require("attention", device)


def _strided(tensor: Tensor | None) -> tuple[int, ...]:
    """The fields of `Strided`."""
    return (0,) * 5 if tensor is None else (address(tensor), *tensor.stride())


def problem(work: Work, out: Tensor, lse: Tensor, *gradients: Tensor) -> tuple[Any, ...]:
    """The fields of `Problem`."""
    (batch, heads, queries, dim), (_, key_heads, keys, value_dim) = work.q.shape, work.v.shape
    return (
        torch.get_num_threads(), DTYPES.index(work.q.dtype), batch, heads, heads // key_heads,
        queries, keys, dim, value_dim, work.block, work.causal, work.window, work.first_tokens,
        dropout.threshold(work.dropout), 1 / (1 - work.dropout),
        float(work.scale), float(work.softcap),
        *_strided(work.q), *_strided(work.k), *_strided(work.v), *_strided(work.bias),
        work.padding, work.keys, out, lse, *(gradients or [None] * 4),
    )  # fmt: skip


def differentiate(
    work: Work, upstream: Upstream, grad_q: Tensor, run: Callable[..., None]
) -> tuple[Tensor, Tensor]:
    """The gradients of k and v, which `run(*problem)` sums in whole vectors of fp32."""
    sums = [
        fresh(upstream.lse, *x.shape[:3], -(-x.shape[3] // 16) * 16).zero_()
        for x in (work.k, work.v)
    ]
    run(*problem(work, upstream.out, upstream.lse, upstream.grad, grad_q, *sums))
    grad_k, grad_v = (
        total[..., : x.shape[3]].to(x.dtype).contiguous()
        for total, x in zip(sums, (work.k, work.v), strict=True)
    )
    return grad_k, grad_v


def _run(function: str, plan: Schedule, *fields: Any) -> None:
    call("attention", function, *fields, len(plan.tasks), plan.tasks, plan.blocks)


def forward(work: Work, plan: Schedule, out: Tensor, lse: Tensor) -> None:
    _run("attention_forward", plan, *problem(work, out, lse))


def backward(
    work: Work, plan_for: PlanFor, upstream: Upstream, grad_q: Tensor
) -> tuple[Tensor, Tensor]:
    plan = plan_for(False)
    return differentiate(
        work, upstream, grad_q, lambda *fields: _run("attention_backward", plan, *fields)
    )
