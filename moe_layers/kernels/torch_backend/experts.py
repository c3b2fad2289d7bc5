"""The fused algorithm in PyTorch's own ops. Shapes are as in `kernels/ops/experts.py`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers.config import GLU
from moe_layers.kernels import dropout
from moe_layers.kernels.ops.accumulation import Buffer
from moe_layers.kernels.ops.experts import Buffers, Gradients, Wanted, Work
from moe_layers.kernels.plans.experts import sort_choices
from moe_layers.kernels.torch_backend.grouped import outer_sums, rows_times_weights

_aten = torch.ops.aten
# Name -> (function, its gradient given the incoming one).
_FUNCTIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "silu": (F.silu, _aten.silu_backward),
    "gelu": (F.gelu, _aten.gelu_backward),
    "gelu_tanh": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda grad, x: _aten.gelu_backward(grad, x, approximate="tanh"),
    ),
    "relu": (F.relu, lambda grad, x: _aten.threshold_backward(grad, x, 0)),
    "squared_relu": (lambda x: F.relu(x).square(), lambda grad, x: 2 * grad * F.relu(x)),
}


plan = sort_choices


def forward(work: Work, keep: bool) -> tuple[Tensor, Tensor]:
    tokens, offsets, scores = work.plan.tokens(), work.plan.offsets, work.plan.by_row(work.scores)
    pre = rows_times_weights(work.x.index_select(0, tokens), work.w_in, offsets, True)
    if work.b_in is not None:
        pre = pre + work.b_in.index_select(0, _expert_of_rows(work))
    hidden = activate(pre.to(scores.dtype), work.function, work.gated, work.glu)
    hidden = (_drop(work, hidden) * scores[:, None]).to(work.x.dtype)
    y = _combine(work, rows_times_weights(hidden, work.w_out, offsets, True))
    return y, pre.contiguous() if keep else pre.new_empty(0, pre.shape[1])


def backward(work: Work, pre: Tensor, grad: Tensor, wanted: Wanted, buffers: Buffers) -> Gradients:
    tokens, offsets, dtype = work.plan.tokens(), work.plan.offsets, work.x.dtype
    pre, scores = pre.to(work.scores.dtype), work.plan.by_row(work.scores)[:, None]
    grad_rows = grad.index_select(0, tokens)
    grad_hidden = rows_times_weights(grad_rows, work.w_out, offsets, False).to(pre.dtype)
    hidden = _drop(work, activate(pre, work.function, work.gated, work.glu))
    grad_scores = work.plan.by_choice((grad_hidden * hidden).sum(1))
    grad_pre = _activation_gradient(work, pre, _drop(work, grad_hidden * scores)).to(dtype)

    def weight_gradient(left: Tensor, right: Tensor, buffer: Buffer | None) -> Tensor:
        if buffer is None:
            return outer_sums(left, right, offsets)
        return buffer.fill(lambda into: into.put(outer_sums(left, right, offsets)))

    grad_x = grad_w_in = grad_b_in = grad_w_out = None
    if wanted.w_out:
        grad_w_out = weight_gradient(grad_rows, (hidden * scores).to(dtype), buffers.w_out)
    if wanted.w_in:
        grad_w_in = weight_gradient(grad_pre, work.x.index_select(0, tokens), buffers.w_in)
    if wanted.b_in:
        grad_b_in = outer_sums(grad_pre, grad_pre.new_ones(len(pre), 1), offsets).squeeze(2)
    if wanted.x:
        grad_x = _combine(work, rows_times_weights(grad_pre, work.w_in, offsets, False))
    return Gradients(grad_x, grad_scores, grad_w_in, grad_b_in, grad_w_out)


def _expert_of_rows(work: Work) -> Tensor:
    rows = torch.arange(len(work.plan.choices), device=work.x.device, dtype=torch.int32)
    return torch.searchsorted(work.plan.offsets[1:-1], rows, right=True)


def _function(name: str, glu: GLU) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    if (slope := glu.sigmoid_slope) == 1:
        return _FUNCTIONS[name]
    return lambda x: x * (slope * x).sigmoid(), lambda grad, x: _aten.silu_backward(grad, slope * x)


def _halves(pre: Tensor, glu: GLU) -> tuple[Tensor, Tensor]:
    """The gate and the linear half, after the clamp and the offset."""
    gate, up = pre.chunk(2, dim=1)
    if glu.clamp is not None:
        gate, up = gate.clamp(max=glu.clamp), up.clamp(-glu.clamp, glu.clamp)
    return gate, up + glu.offset if glu.offset else up


def activate(pre: Tensor, name: str, gated: bool, glu: GLU) -> Tensor:
    function, _ = _function(name, glu)
    if not gated:
        return function(pre)
    gate, up = _halves(pre, glu)
    return function(gate) * up


def _activation_gradient(work: Work, pre: Tensor, grad: Tensor) -> Tensor:
    function, gradient = _function(work.function, work.glu)
    if not work.gated:
        return gradient(grad, pre)
    gate, up = _halves(pre, work.glu)
    grad_gate, grad_up = gradient(grad * up, gate), grad * function(gate)
    if (limit := work.glu.clamp) is not None:
        gate, up = pre.chunk(2, dim=1)
        grad_gate.masked_fill_(gate > limit, 0)
        grad_up.masked_fill_(up.abs() > limit, 0)
    return torch.cat([grad_gate, grad_up], dim=1)


def _drop(work: Work, hidden: Tensor) -> Tensor:
    if work.keys is None:
        return hidden
    columns = torch.arange(hidden.shape[1], device=hidden.device)
    keys = work.plan.by_row(work.keys)[:, None]
    return hidden * dropout.multipliers(keys, columns, work.dropout, hidden.dtype)


def _combine(work: Work, per_row: Tensor) -> Tensor:
    """Each token gathers and sums its rows. Without atomics, that is deterministic."""
    rows = work.plan.with_rows(len(work.x)).rows
    if len(per_row) == 0:
        return torch.zeros_like(work.x)
    gathered = per_row.index_select(0, rows.flatten().clamp(min=0)).view(*rows.shape, -1)
    return gathered.masked_fill_(rows[:, :, None] < 0, 0).sum(1)
