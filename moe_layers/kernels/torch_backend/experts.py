"""The fused algorithm in PyTorch's own ops. Shapes are as in `kernels/experts.py`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers.kernels import dropout
from moe_layers.kernels.ops.experts import Gradients, Wanted, Work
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


def forward(work: Work, keep: bool) -> tuple[Tensor, Tensor]:
    plan, dtype = work.plan, work.x.dtype
    pre = rows_times_weights(work.x.index_select(0, plan.tokens), work.w_in, plan.offsets, True)
    if work.b_in is not None:
        pre = pre + work.b_in.index_select(0, _expert_of_rows(work))
    hidden = activate(pre.to(work.scores.dtype), work.function, work.gated)
    hidden = _drop(work, hidden) * work.scores[:, None]
    y = _combine(work, rows_times_weights(hidden.to(dtype), work.w_out, plan.offsets, True))
    return y, pre.contiguous() if keep else pre.new_empty(0, pre.shape[1])


def backward(work: Work, pre: Tensor, grad: Tensor, wanted: Wanted) -> Gradients:
    plan, dtype, wide = work.plan, work.x.dtype, work.scores.dtype
    pre, scores = pre.to(wide), work.scores[:, None]
    grad_rows = grad.index_select(0, plan.tokens)
    pulled = rows_times_weights(grad_rows, work.w_out, plan.offsets, False).to(wide)
    hidden = _drop(work, activate(pre, work.function, work.gated))
    unused = torch.arange(len(pre), device=pre.device) >= plan.offsets[-1]
    grad_scores = (pulled * hidden).sum(1).masked_fill_(unused, 0)
    grad_pre = _activation_gradient(work, pre, _drop(work, pulled * scores)).to(dtype)
    grad_x = grad_w_in = grad_b_in = grad_w_out = None
    if wanted.w_out:
        grad_w_out = outer_sums(grad_rows, (hidden * scores).to(dtype), plan.offsets)
    if wanted.w_in:
        grad_w_in = outer_sums(grad_pre, work.x.index_select(0, plan.tokens), plan.offsets)
    if wanted.b_in:
        grad_b_in = outer_sums(grad_pre, grad_pre.new_ones(len(pre), 1), plan.offsets).squeeze(2)
    if wanted.x:
        grad_x = _combine(work, rows_times_weights(grad_pre, work.w_in, plan.offsets, False))
    return Gradients(grad_x, grad_scores, grad_w_in, grad_b_in, grad_w_out)


def _expert_of_rows(work: Work) -> Tensor:
    rows = torch.arange(len(work.scores), device=work.x.device, dtype=torch.int32)
    return torch.searchsorted(work.plan.offsets[1:-1], rows, right=True)


def activate(pre: Tensor, name: str, gated: bool) -> Tensor:
    function, _ = _FUNCTIONS[name]
    if not gated:
        return function(pre)
    gate, up = pre.chunk(2, dim=1)
    return function(gate) * up


def _activation_gradient(work: Work, pre: Tensor, grad: Tensor) -> Tensor:
    function, gradient = _FUNCTIONS[work.function]
    if not work.gated:
        return gradient(grad, pre)
    gate, up = pre.chunk(2, dim=1)
    return torch.cat([gradient(grad * up, gate), grad * function(gate)], dim=1)


def _drop(work: Work, hidden: Tensor) -> Tensor:
    if work.keys is None:
        return hidden
    columns = torch.arange(hidden.shape[1], device=hidden.device)
    return hidden * dropout.multipliers(work.keys[:, None], columns, work.dropout, hidden.dtype)


def _combine(work: Work, per_row: Tensor) -> Tensor:
    """Each token gathers and sums its rows. Without atomics, the bits repeat."""
    rows = work.plan.rows
    if len(per_row) == 0:
        return torch.zeros_like(work.x)
    gathered = per_row.index_select(0, rows.flatten().clamp(min=0)).view(*rows.shape, -1)
    return gathered.masked_fill_(rows[:, :, None] < 0, 0).sum(1)
