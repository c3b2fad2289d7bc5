"""Block-sparse attention as custom ops, one pair for each back end.

A back end is a module with `prepare(device)`, `forward(work, plan, out, lse)` and
`backward(work, plan, upstream, first, second)`. Each task of a `Schedule` writes its own rows of
the flat results, so there are no atomics. Backward runs twice: for the queries' gradient, and then,
with `second` given, for those of the keys and the values.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layers.config import BACKENDS
from moe_layers.kernels import select
from moe_layers.kernels.ops.derivatives import not_differentiable
from moe_layers.kernels.plans.schedule import Schedule, Shape, schedule
from moe_layers.kernels.plans.snapshot import on_host
from moe_layers.kernels.precision import at_least_fp32, no_autocast


class Work(NamedTuple):
    q: Tensor  # [batch, heads, queries, dim]; like k and v, contiguous in the last dimension alone
    k: Tensor  # [batch, fewer heads, keys, dim]
    v: Tensor
    bias: Tensor | None  # fp32, expanded to [batch, heads, queries, keys]
    padding: Tensor | None  # [batch, keys] bool
    keys: Tensor | None  # [batch, heads, queries] int32, under dropout
    block: int
    causal: bool
    scale: float
    dropout: float


class Upstream(NamedTuple):
    grad: Tensor  # [batch, heads, queries, dim], contiguous
    # [batch, heads, queries, 2]: the highest score, and the logsumexp of the scores less that. In
    # one number, a bias of -1e9 would swallow the second. (+inf, 0) where nothing is seen.
    lse: Tensor
    delta: Tensor  # [batch, heads, queries]: grad . output


class _Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    padding: Tensor | None
    keys: Tensor | None
    layout: Tensor
    documents: Tensor | None
    first_head: int
    block: int
    max_length: int
    causal: bool
    scale: float
    dropout: float

    def work(self) -> Work:
        # No copy otherwise: decoding must not read the whole cache.
        q, k, v = (
            x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)
            for x in (self.q, self.k, self.v)
        )
        bias, padding = self.bias, None if self.padding is None else self.padding.contiguous()
        if bias is not None:
            own = bias[tuple(slice(None if stride else 1) for stride in bias.stride())]
            bias = own.to(at_least_fp32(q.dtype)).expand(*q.shape[:3], k.shape[2])
        return Work(
            q, k, v, bias, padding, self.keys, self.block, self.causal, self.scale, self.dropout
        )

    def plan(self, owns_keys: bool) -> Schedule:
        batch, heads, queries, _ = self.q.shape
        shape = Shape(
            batch, heads, self.first_head, queries, self.k.shape[2],
            self.block, self.max_length, self.causal,
        )  # fmt: skip
        layout = on_host(self.layout, queries, shape.keys, self.block, self.documents is not None)
        return schedule(layout, shape, self.documents, self.q.device, owns_keys)


_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? padding, Tensor? keys, Tensor layout, "
    "Tensor? documents, int first_head, int block, int max_length, bool causal, float scale, "
    "float dropout"
)
_TENSORS = 8


def _forward(backend: ModuleType, operands: _Operands) -> tuple[Tensor, Tensor]:
    q, plan = operands.q, operands.plan(owns_keys=False)
    out = q.new_empty(plan.rows, q.shape[3])
    lse = q.new_empty(plan.rows, 2, dtype=at_least_fp32(q.dtype))
    if len(plan.tasks):
        backend.forward(operands.work(), plan, out, lse)
    if len(plan.merged):
        peaks, logs = lse[plan.parts].unbind(-1)
        peak = peaks.amax(1, keepdim=True)
        logs = (peaks - peak + logs).masked_fill_(peaks == -torch.inf, -torch.inf)
        whole = logs.logsumexp(1, keepdim=True)
        shares = (logs - whole).exp().masked_fill_(peaks == -torch.inf, 0)
        lse[plan.merged] = torch.cat([peak, whole], 1)
        out[plan.merged] = (out[plan.parts] * shares[..., None]).sum(1).to(out.dtype)
    sees_nothing = lse[:, 0] == -torch.inf
    lse[:, 0].masked_fill_(sees_nothing, torch.inf)
    lse[:, 1].masked_fill_(sees_nothing, 0)
    rows = q.shape[:3].numel()
    return out[:rows].view(q.shape), lse[:rows].view(*q.shape[:3], 2)


def _backward(
    backend: ModuleType, operands: _Operands, out: Tensor, lse: Tensor, grad: Tensor, for_bias: bool
) -> list[Tensor]:
    work, (batch, heads, _, dim) = operands.work(), operands.q.shape
    upstream = Upstream(grad.contiguous(), lse, (grad.to(lse.dtype) * out).sum(-1).contiguous())

    def gradients(owns_keys: bool, length: int) -> list[Tensor]:
        plan = operands.plan(owns_keys)
        found = [out.new_empty(plan.rows, dim) for _ in range(1 + owns_keys)]
        if len(plan.tasks):
            backend.backward(work, plan, upstream, found[0], found[1] if owns_keys else None)
        for result in found if len(plan.merged) else ():
            result[plan.merged] = result[plan.parts].sum(1)
        return [
            result[: batch * heads * length].view(batch, heads, length, dim) for result in found
        ]

    results, groups = gradients(False, work.q.shape[2]), work.k.shape[1]
    for per_head in gradients(True, work.k.shape[2]):
        results.append(per_head if groups == heads else per_head.unflatten(1, (groups, -1)).sum(2))
    if for_bias and operands.bias is not None:
        # Many tasks add to one number of a broadcast bias, which PyTorch's own ops do in order.
        reference = select.load("torch", "attention")
        total = reference.bias_gradient(work, operands.plan(False), upstream, operands.bias.shape)
        results.append(total.to(operands.bias.dtype))
    return results


def _define(backend: str) -> Callable[..., tuple[Tensor, Tensor]]:
    name = f"moe_layers::attention_{backend}"

    @torch.library.custom_op(name, mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor)")
    def forward(*arguments: Any) -> Any:
        with no_autocast(arguments[0].device):
            return _forward(select.load(backend, "attention"), _Operands(*arguments))

    @torch.library.custom_op(
        f"{name}_backward",
        mutates_args=(),
        schema=f"({_SCHEMA}, Tensor out, Tensor lse, Tensor grad, bool for_bias) -> Tensor[]",
    )
    def backward(*arguments: Any) -> Any:
        with no_autocast(arguments[0].device):
            operands = _Operands(*arguments[:-4])
            return _backward(select.load(backend, "attention"), operands, *arguments[-4:])

    @forward.register_fake
    def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return q.new_empty(q.shape), q.new_empty(*q.shape[:3], 2, dtype=at_least_fp32(q.dtype))

    @backward.register_fake
    def _(*arguments: Any) -> list[Tensor]:
        return [operand.new_empty(operand.shape) for operand in arguments[: 3 + arguments[-1]]]

    def differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
        *tensors, out, lse = ctx.saved_tensors
        with torch.no_grad():
            found = backward(*tensors, *ctx.settings, out, lse, grad, ctx.needs_input_grad[3])
        found = not_differentiable(found, [grad, *tensors[:4]])
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    forward.register_autograd(differentiate, setup_context=_remember)
    return forward


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS], *output)
    ctx.settings = inputs[_TENSORS:]
    ctx.mark_non_differentiable(output[1])


_OPS = {backend: _define(backend) for backend in BACKENDS if backend != "auto"}


def attend(backend: str, *operands: Any) -> Tensor:
    """See `_Operands`."""
    return _OPS[backend](*operands)[0]


@select.outside_compiled_graphs
def choose_backend(
    requested: str,
    device: torch.device,
    dtype: torch.dtype,
    block: int,
    dim: int,
    causal: bool,
    biased: bool,
    dropout: bool,
) -> str:
    def trial(backend: ModuleType) -> list[Tensor]:
        """Three blocks and a ragged one, grouped heads, padding, and a block that is skipped."""
        source: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
        length = 3 * block + 5
        q, grad, k, v = (
            torch.randn(1, heads, length, dim, dtype=torch.float32, **source).to(device, dtype)
            for heads in (2, 2, 1, 1)
        )
        layout = torch.ones(1, 4, 4, dtype=torch.bool, device="cpu")
        layout[0, 3, 1] = False
        padding = (torch.rand(1, length, **source) < 0.1).to(device)
        keys = torch.randint(2**31, q.shape[:3], dtype=torch.int32, **source).to(device)
        bias = torch.randn(length, length, dtype=torch.float32, **source).to(device)
        operands = _Operands(
            q, k, v, bias if biased else None, padding, keys if dropout else None, layout, None,
            0, block, length, causal, dim**-0.5, 0.25 * dropout,
        )  # fmt: skip
        out, lse = _forward(backend, operands)
        return [out, *_backward(backend, operands, out, lse, grad, False)]

    variant = (block, dim, causal, biased, dropout)
    return select.choose(requested, "attention", device, dtype, variant, trial)
