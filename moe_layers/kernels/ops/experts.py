"""The fused feed-forward as custom ops, one pair for each back end.

T tokens of width D with k choices each; E experts of hidden width H; R rows (see `Plan`); P is 2H
when the activation has a gate, and H otherwise.

A back end is a module with `prepare(device)`, `plan(experts, E, max_rows)`, `forward(work, keep)`
and `backward(work, pre, grad, wanted, buffers)`. Only the input, the pre-activation, the scores
and the plan are kept between the last two.
"""

import functools
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layers.config import ACTIVATIONS, BACKENDS, GLU
from moe_layers.kernels import select
from moe_layers.kernels.ops import output_bias
from moe_layers.kernels.ops.accumulation import Accumulator, Buffer
from moe_layers.kernels.ops.derivatives import not_differentiable
from moe_layers.kernels.plans.experts import Plan
from moe_layers.kernels.precision import at_least_fp32, no_autocast

_FEW_ROWS = 16  # for each expert; with more, hardly any is idle
_glu = functools.lru_cache(GLU)  # its checks take microseconds


class Work(NamedTuple):
    """A back end's operands: contiguous, and in the compute dtype but for the fp32 scores."""

    x: Tensor  # [T, D]
    scores: Tensor  # [T, k]
    w_in: Tensor  # [E, P, D]
    b_in: Tensor | None  # [E, P]
    w_out: Tensor  # [E, D, H]
    plan: Plan
    keys: Tensor | None  # [T, k] int32, under dropout
    function: str
    gated: bool
    glu: GLU
    dropout: float


class Wanted(NamedTuple):
    """The gradients that are worth a matmul. Frozen weights need none."""

    x: bool
    w_in: bool
    b_in: bool
    w_out: bool


class Buffers(NamedTuple):
    """Where the weights' gradients go. None asks for a new tensor in the compute dtype."""

    w_in: Buffer | None = None
    w_out: Buffer | None = None


class Gradients(NamedTuple):
    x: Tensor | None
    scores: Tensor
    w_in: Tensor | None
    b_in: Tensor | None
    w_out: Tensor | None


class Operands(NamedTuple):
    """What both passes take. Casting inside the op keeps autocast's copies out of what is saved."""

    x: Tensor
    scores: Tensor
    w_in: Tensor
    b_in: Tensor | None
    w_out: Tensor
    b_out: Tensor | None
    keys: Tensor | None
    activation: str
    clamp: float | None  # these three are the fields of `GLU`
    offset: float
    sigmoid_slope: float
    dropout: float
    dtype: torch.dtype

    @property
    def differentiable(self) -> tuple[Any, ...]:
        return self.x, self.scores, self.w_in, self.b_in, self.w_out, self.b_out

    def work(self, plan: Plan, skips_idle: bool = False) -> Work:
        def cast(tensor: Any, dtype: torch.dtype = self.dtype) -> Any:
            return None if tensor is None else tensor.to(dtype).contiguous()

        def cast_busy(weights: Tensor) -> Any:
            """On a GPU, asking which experts are idle would make the host wait."""
            few = weights.is_cpu and len(plan.choices) < _FEW_ROWS * len(weights)
            if weights.dtype == self.dtype or not (few and skips_idle):
                return cast(weights)
            busy = weights.new_empty(weights.shape, dtype=self.dtype)
            for expert in plan.offsets.diff().nonzero().flatten().tolist():
                busy[expert] = weights[expert]
            return busy

        return Work(
            cast(self.x), cast(self.scores, at_least_fp32(self.dtype)),
            cast_busy(self.w_in), cast(self.b_in), cast_busy(self.w_out),
            plan, self.keys, *ACTIVATIONS[self.activation],
            _glu(clamp=self.clamp, offset=self.offset, sigmoid_slope=self.sigmoid_slope),
            self.dropout,
        )  # fmt: skip


_OPERANDS = (
    "Tensor x, Tensor scores, Tensor w_in, Tensor? b_in, Tensor w_out, Tensor? b_out, "
    "Tensor? keys, str activation, float? clamp, float offset, float sigmoid_slope, "
    "float dropout, ScalarType dtype"
)
_DIFFERENTIABLE, _TENSORS, _ALL = 6, 7, len(Operands._fields)


def _forward(
    backend: str, operands: Operands, experts: Tensor, max_rows: int | None, keep: bool
) -> tuple[Tensor, ...]:
    """The output, the pre-activation if it is to `keep`, and the fields of the plan."""
    module = select.load(backend, "experts")
    with no_autocast(experts.device):
        plan = module.plan(experts, len(operands.w_in), max_rows)
        if max_rows is not None:  # the kernels would run past their buffers
            torch._assert_async(plan.offsets[-1] <= max_rows, "more choices than max_rows")
        y, pre = module.forward(operands.work(plan, backend == "cpp"), keep)
        if operands.b_out is not None:
            output_bias.add_(y, operands.b_out, operands.scores, plan.with_rows(len(y)))
    return y, pre, *plan


def _backward(
    backend: str,
    operands: Operands,
    pre: Tensor,
    plan: Plan,
    grad: Tensor,
    wanted: list[bool],
    buffers: Buffers,
) -> list[Any]:
    """The `wanted` ones of the gradients of the first operands. One in a buffer is None."""
    plan, grad_b_out = plan.with_rows(len(grad)), None
    with no_autocast(grad.device):
        work = operands.work(plan, backend == "cpp")
        found = select.load(backend, "experts").backward(
            work, pre, grad.contiguous(), Wanted(wanted[0], *wanted[2:5]), buffers
        )
        if operands.b_out is not None:
            more, grad_b_out = output_bias.gradients(grad, operands.b_out, operands.scores, plan)
            found.scores.add_(more)
    found = found._replace(**{name: None for name, one in buffers._asdict().items() if one})
    pairs = compress(zip([*found, grad_b_out], operands.differentiable, strict=True), wanted)
    return [None if gradient is None else gradient.to(operand) for gradient, operand in pairs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS], *output[1:])
    ctx.settings = inputs[_TENSORS:_ALL]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient of zeros for `pre`


def _differentiate(ctx: Any, grad: Tensor | None, run: Callable[..., list[Any]]) -> tuple[Any, ...]:
    """`run` takes what `_backward` does, between its back end and its buffers."""
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    *tensors, pre, choices, offsets, rows = ctx.saved_tensors
    operands, wanted = Operands(*tensors, *ctx.settings), [*ctx.needs_input_grad[:_DIFFERENTIABLE]]
    with torch.no_grad():
        gradients = run(operands, pre, Plan(choices, offsets, rows), grad, wanted)
    found = iter(not_differentiable(gradients, [grad, *operands.differentiable]))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _define(backend: str) -> Callable[..., tuple[Tensor, ...]]:
    name = f"moe_layers::experts_{backend}"

    @torch.library.custom_op(
        name,
        mutates_args=(),
        schema=f"({_OPERANDS}, Tensor experts, SymInt? max_rows, bool keep) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    )
    def forward(*arguments: Any) -> Any:
        return _forward(backend, Operands(*arguments[:_ALL]), *arguments[_ALL:])

    @torch.library.custom_op(
        f"{name}_backward",
        mutates_args=(),
        schema=f"({_OPERANDS}, Tensor pre, Tensor choices, Tensor offsets, Tensor rows, "
        "Tensor grad, bool[] wanted) -> Tensor[]",
    )
    def backward(*arguments: Any) -> Any:
        pre, *plan, grad, wanted = arguments[_ALL:]
        operands = Operands(*arguments[:_ALL])
        return _backward(backend, operands, pre, Plan(*plan), grad, wanted, Buffers())

    @forward.register_fake
    def _(*arguments: Any) -> tuple[Tensor, ...]:
        operands, (experts, max_rows, keep) = Operands(*arguments[:_ALL]), arguments[_ALL:]
        (tokens, k), (count, projected, _) = experts.shape, operands.w_in.shape
        rows = tokens * k if max_rows is None else torch.sym_min(tokens * k, max_rows)
        y = operands.x.new_empty(operands.x.shape, dtype=operands.dtype)
        # Only Triton's sort finds each choice's row on its way.
        shapes = (rows,), (count + 1,), (tokens if backend == "triton" else 0, k)
        plan = (y.new_empty(shape, dtype=torch.int32) for shape in shapes)
        return y, y.new_empty(rows if keep else 0, projected), *plan

    @backward.register_fake
    def _(*arguments: Any) -> list[Tensor]:
        return [operand.new_empty(operand.shape) for operand in compress(arguments, arguments[-1])]

    def run_backward(operands: Operands, pre: Tensor, plan: Plan, *rest: Any) -> Any:
        return backward(*operands, pre, *plan, *rest)

    forward.register_autograd(
        lambda ctx, grad, *_: _differentiate(ctx, grad, run_backward), setup_context=_save
    )
    return forward


_OPS = {backend: _define(backend) for backend in BACKENDS if backend != "auto"}


class _Accumulating(torch.autograd.Function):
    """The op, with the gradients of `w_in` and `w_out` sent to accumulators and not returned."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.backend, ctx.accumulators = arguments
        output = _OPS[ctx.backend](*inputs, True)
        _save(ctx, arguments, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        def run(*arguments: Any) -> list[Any]:
            buffers = Buffers(*(one and one.next_buffer() for one in ctx.accumulators))
            return _backward(ctx.backend, *arguments, buffers)  # type: ignore[call-arg]

        return _differentiate(ctx, grad, run)


def feed_forward(
    backend: str,
    operands: Operands,
    experts: Tensor,
    max_rows: int | None = None,
    accumulators: tuple[Accumulator | None, Accumulator | None] = (None, None),
) -> Tensor:
    """[T, D]: each token's sum, over its choices, of score x expert(token)."""
    inputs = operands.differentiable
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    if keep and (accumulators[0] or accumulators[1]):
        y: Tensor = _Accumulating.apply(*operands, experts, max_rows, backend, accumulators)
        return y
    if backend == "cpp" and not keep and _runs_eagerly(operands.x):
        # When decoding, torch's dispatcher would take as long as the kernel.
        return _forward(backend, operands, experts, max_rows, False)[0]
    return _OPS[backend](*operands, experts, max_rows, keep)[0]


def _runs_eagerly(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(x) is not Tensor or not x.is_cpu:
        return False
    return not (torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())
