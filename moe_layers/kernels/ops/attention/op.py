"""The attention as custom ops, a pair for each back end. Sinks are added here, for all of them."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layers.config import BACKENDS
from moe_layers.kernels import select
from moe_layers.kernels.ops.attention.work import Upstream, Work, whole_rows
from moe_layers.kernels.ops.derivatives import not_differentiable
from moe_layers.kernels.plans.areas import stack_areas, window_areas
from moe_layers.kernels.plans.documents import Sequences
from moe_layers.kernels.plans.schedule import Schedule, Shape, schedule
from moe_layers.kernels.plans.selection import Selection, blocks_of
from moe_layers.kernels.plans.snapshot import on_host
from moe_layers.kernels.precision import at_least_fp32, no_autocast


class Operands(NamedTuple):
    """Shapes are as in `Work`. With neither `layout` nor `blocks`, the window alone decides."""

    q: Tensor
    k: Tensor
    v: Tensor
    block: int
    causal: bool
    scale: float
    bias: Tensor | None = None
    sinks: Tensor | None = None  # [heads]
    padding: Tensor | None = None
    keys: Tensor | None = None
    documents: Tensor | None = None  # [batch, keys] ids
    layout: Tensor | None = None  # see `plans/areas.py`
    blocks: Tensor | None = None  # [batch, key heads, queries, n], counted within a document
    spans: list[int] | None = None  # see `Sequences.of`
    first_head: int = 0
    max_length: int = 2**31 - 1
    dropout: float = 0.0
    softcap: float = 0.0
    window: int = 0
    first_tokens: int = 0

    @property
    def kernel(self) -> str:
        return "attention" if self.blocks is None else "selected"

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
        window, first_tokens = (min(size, k.shape[2]) for size in (self.window, self.first_tokens))
        return Work(
            q, k, v, bias, padding, self.keys, self.block, self.causal, self.scale, self.dropout,
            self.softcap, window, first_tokens,
        )  # fmt: skip

    def sequences(self) -> Sequences:
        return Sequences.of(self.q, self.k, self.spans, self.documents)

    def plan(self, owns_keys: bool) -> Schedule:
        if self.layout is None:
            layout = _window(self.window, self.first_tokens, self.block, self.max_length)
        else:
            layout = self.layout_on_host()
        shape = Shape(
            self.sequences(), self.q.shape[1], self.first_head,
            self.block, self.max_length, self.causal,
        )  # fmt: skip
        return schedule(layout, shape, self.q.device, owns_keys)

    def layout_on_host(self) -> Tensor:
        assert self.layout is not None
        keys, is_scattered = self.k.shape[2], self.documents is not None or bool(self.spans)
        first = 0 if is_scattered else (keys - self.q.shape[2]) // self.block
        return on_host(self.layout, slice(first, -(-keys // self.block)))

    def selection(self) -> Selection:
        assert self.blocks is not None
        return Selection.of(self.blocks, blocks_of(self.sequences(), self.block, self.q.device))


@functools.lru_cache(64)
def _window(size: int, first_tokens: int, block: int, max_length: int) -> Tensor:
    """One tensor for all layers, which therefore share their schedules."""
    return stack_areas(
        [window_areas(size or max_length, first_tokens, block, -(-max_length // block))]
    )


_TYPES = {
    Tensor: "Tensor", Tensor | None: "Tensor?", list[int] | None: "SymInt[]?",
    int: "int", bool: "bool", float: "float",
}  # fmt: skip
_SCHEMA = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in Operands.__annotations__.items())
DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")


def _merge_parts(out: Tensor, lse: Tensor, plan: Schedule) -> None:
    peaks, logs = lse[plan.parts].unbind(-1)
    peak = peaks.amax(1, keepdim=True)
    logs = (peaks - peak + logs).masked_fill_(peaks == -torch.inf, -torch.inf)
    whole = logs.logsumexp(1, keepdim=True)
    shares = (logs - whole).exp().masked_fill_(peaks == -torch.inf, 0)
    lse[plan.merged] = torch.cat([peak, whole], 1)
    out[plan.merged] = (out[plan.parts] * shares[..., None]).sum(1).to(out.dtype)


def _add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    """A sink is one more score, whose value is zero. So it only takes a share of the softmax."""
    (peak, rest), sink = lse.unbind(-1), sinks.to(lse.dtype)[:, None]
    top = torch.maximum(peak, sink)
    of_keys = (peak - top + rest).masked_fill_(peak == -torch.inf, -torch.inf)
    whole = torch.logaddexp(of_keys, (sink - top).masked_fill_(top == -torch.inf, 0))
    out.mul_((of_keys - whole).exp_()[..., None])
    lse.copy_(torch.stack([top, whole], -1))


def run_forward(backend: ModuleType, operands: Operands) -> tuple[Tensor, Tensor]:
    """The output, and `Upstream.lse`."""
    q, shape, width = operands.q, operands.q.shape[:3], operands.v.shape[3]
    plan = operands.plan(owns_keys=False) if operands.blocks is None else None
    rows = shape.numel() if plan is None else plan.rows
    out, lse = backend.empty(q, rows, width), q.new_empty(rows, 2, dtype=at_least_fp32(q.dtype))
    if rows:
        backend.forward(operands.work(), plan or operands.selection(), out, lse)
    if plan and len(plan.merged):
        _merge_parts(out, lse, plan)
    out, lse = out[: shape.numel()].view(*shape, width), lse[: shape.numel()].view(*shape, 2)
    if operands.sinks is not None:
        _add_sinks(out, lse, operands.sinks)
    sees_nothing = lse[..., 0] == -torch.inf
    lse[..., 0].masked_fill_(sees_nothing, torch.inf)
    lse[..., 1].masked_fill_(sees_nothing, 0)
    return out, lse


def run_backward(
    backend: ModuleType, operands: Operands, upstream: Upstream, for_bias: bool
) -> list[Tensor]:
    """The gradients of q, k and v; of the bias, if asked for; and of any sinks."""
    work, q, sinks = operands.work(), operands.q, operands.sinks
    upstream = Upstream(*(tensor.contiguous() for tensor in upstream))
    if not q.numel():
        results = [x.new_zeros(x.shape) for x in (q, work.k, work.v)]
    elif operands.blocks is None:
        flat = backend.empty(q, (plan := operands.plan(False)).rows, q.shape[3])
        of_keys = backend.backward(work, operands.plan, upstream, flat)
        results = [whole_rows(flat, plan, *q.shape[:3]), *of_keys]
    else:
        flat = backend.empty(q, q.shape[:3].numel(), q.shape[3])
        results = [
            flat.view(q.shape),
            *backend.backward(work, operands.selection(), upstream, flat),
        ]
    if for_bias and operands.bias is not None:
        # Many tasks add to one number of a broadcast bias, which PyTorch's own ops do in order.
        reference = select.load("torch", "attention")
        total = reference.bias_gradient(work, operands.plan(False), upstream, operands.bias.shape)
        results.append(total.to(operands.bias.dtype))
    if sinks is not None:
        peak, rest = upstream.lse.unbind(-1)
        shares = (sinks.to(peak.dtype)[:, None] - peak - rest).exp_()
        results.append(-(shares * backend.row_dots(upstream)).sum((0, 2)).to(sinks.dtype))
    return results


class Ops(NamedTuple):
    """One back end's pair of ops. Both begin with the fields of `Operands`."""

    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., list[Tensor]]

    def gradients(self, operands: Operands, upstream: Upstream, for_bias: bool) -> dict[str, Any]:
        """By the names in `DIFFERENTIABLE`."""
        with torch.no_grad():
            found = self.backward(*operands, *upstream, for_bias)
        sources = [upstream.grad, *(getattr(operands, name) for name in DIFFERENTIABLE)]
        names = _differentiated(operands, for_bias)
        return dict(zip(names, not_differentiable(found, sources), strict=True))


def _differentiated(operands: Operands, for_bias: bool) -> list[str]:
    given = [name for name in DIFFERENTIABLE if getattr(operands, name) is not None]
    return [name for name in given if for_bias or name != "bias"]


def save_operands(ctx: Any, operands: Operands, *others: Tensor) -> None:
    tensors = {name: x for name, x in operands._asdict().items() if isinstance(x, Tensor)}
    ctx.save_for_backward(*others, *tensors.values())
    ctx.names, ctx.rest = [*tensors], operands._replace(**dict.fromkeys(tensors))  # type: ignore[arg-type]


def saved_operands(ctx: Any) -> tuple[Operands, list[Tensor]]:
    saved, count = ctx.saved_tensors, len(ctx.names)
    return ctx.rest._replace(**dict(zip(ctx.names, saved[-count:], strict=True))), saved[:-count]


def _define(backend: str) -> Ops:
    name, count = f"moe_layers::attention_{backend}", len(Operands._fields)

    @torch.library.custom_op(name, mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor)")
    def forward(*arguments: Any) -> Any:
        operands = Operands(*arguments)
        with no_autocast(operands.q.device):
            return run_forward(select.load(backend, operands.kernel), operands)

    @torch.library.custom_op(
        f"{name}_backward",
        mutates_args=(),
        schema=f"({_SCHEMA}, Tensor grad, Tensor out, Tensor lse, bool for_bias) -> Tensor[]",
    )
    def backward(*arguments: Any) -> Any:
        operands, upstream = Operands(*arguments[:count]), Upstream(*arguments[count:-1])
        with no_autocast(operands.q.device):
            module = select.load(backend, operands.kernel)
            return run_backward(module, operands, upstream, arguments[-1])

    @forward.register_fake
    def _(q: Tensor, _k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        lse = q.new_empty(*q.shape[:3], 2, dtype=at_least_fp32(q.dtype))
        return q.new_empty(*q.shape[:3], v.shape[3]), lse

    @backward.register_fake
    def _(*arguments: Any) -> list[Tensor]:
        operands = Operands(*arguments[:count])
        inputs = (getattr(operands, name) for name in _differentiated(operands, arguments[-1]))
        return [x.new_empty(x.shape) for x in inputs]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        save_operands(ctx, Operands(*inputs), *output)
        ctx.mark_non_differentiable(output[1])

    def differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
        operands, results = saved_operands(ctx)
        for_bias = ctx.needs_input_grad[Operands._fields.index("bias")]
        found = ops.gradients(operands, Upstream(grad, *results), for_bias)
        return tuple(found.get(field) for field in Operands._fields)

    forward.register_autograd(differentiate, setup_context=remember)
    ops = Ops(forward, backward)
    return ops


OPS = {backend: _define(backend) for backend in BACKENDS if backend != "auto"}
