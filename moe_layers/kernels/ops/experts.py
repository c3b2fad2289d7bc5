"""The fused feed-forward as custom ops, one pair for each back end.

T tokens of width D; E experts of hidden width H; R rows (see `Plan`); P is 2H when the
activation has a gate, and H otherwise.

A back end is a module with `prepare(device)`, `forward(work, keep)` and
`backward(work, pre, grad, wanted)`. Only the input, the pre-activation, the scores and the indices
are kept between the two.
"""

from collections.abc import Callable
from itertools import compress
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers.config import ACTIVATIONS, BACKENDS, MoEConfig
from moe_layers.kernels import select
from moe_layers.kernels.ops import output_bias
from moe_layers.kernels.plans.experts import Plan, sort_choices
from moe_layers.kernels.precision import at_least_fp32, no_autocast


class Work(NamedTuple):
    """A back end's operands: contiguous, and in the compute dtype but for the fp32 scores."""

    x: Tensor  # [T, D]
    scores: Tensor  # [R]
    w_in: Tensor  # [E, P, D]
    b_in: Tensor | None  # [E, P]
    w_out: Tensor  # [E, D, H]
    plan: Plan
    keys: Tensor | None  # [R] int32, under dropout
    function: str
    gated: bool
    dropout: float


class Wanted(NamedTuple):
    """The gradients that are worth a matrix product. Frozen weights need none."""

    x: bool
    w_in: bool
    b_in: bool
    w_out: bool


class Gradients(NamedTuple):
    x: Tensor | None
    scores: Tensor
    w_in: Tensor | None
    b_in: Tensor | None
    w_out: Tensor | None


class _Operands(NamedTuple):
    """The op's arguments. Casting inside it keeps autocast's copies out of what is saved."""

    x: Tensor
    scores: Tensor  # [T, k]
    w_in: Tensor
    b_in: Tensor | None
    w_out: Tensor
    b_out: Tensor | None
    choices: Tensor  # these two as from `sort_choices`
    offsets: Tensor
    keys: Tensor | None
    activation: str
    dropout: float
    dtype: torch.dtype

    def work(self, with_rows: bool = True) -> Work:
        def cast(tensor: Any) -> Any:
            return None if tensor is None else tensor.to(self.dtype).contiguous()

        scores = self.scores.to(at_least_fp32(self.dtype)).flatten().index_select(0, self.choices)
        tokens, k = self.scores.shape
        plan = Plan.of(self.choices, self.offsets, tokens, k, with_rows)
        return Work(
            cast(self.x), scores, cast(self.w_in), cast(self.b_in), cast(self.w_out),
            plan, self.keys, *ACTIVATIONS[self.activation], self.dropout,
        )  # fmt: skip


_SCHEMA = (
    "Tensor x, Tensor scores, Tensor w_in, Tensor? b_in, Tensor w_out, Tensor? b_out, "
    "Tensor choices, Tensor offsets, Tensor? keys, str activation, float dropout, "
    "ScalarType dtype"
)
_DIFFERENTIABLE, _TENSORS = 6, 9


def _forward(backend: str, operands: _Operands, keep: bool) -> tuple[Tensor, Tensor]:
    work = operands.work(with_rows=backend != "cpp" or operands.b_out is not None)
    y, pre = select.load(backend, "experts").forward(work, keep)
    if operands.b_out is not None:
        output_bias.add_(y, operands.b_out, operands.scores, work.plan)
    return y, pre


def _backward(
    backend: str, operands: _Operands, pre: Tensor, grad: Tensor, wanted: list[bool]
) -> list[Tensor]:
    """The `wanted` ones of the gradients of the first operands, each in its operand's dtype."""
    work = operands.work()
    found = select.load(backend, "experts").backward(
        work, pre, grad.contiguous(), Wanted(wanted[0], *wanted[2:5])
    )
    # Row -1 is the added zero.
    grad_scores, grad_b_out = F.pad(found.scores, (0, 1))[work.plan.rows], None
    if operands.b_out is not None:
        more, grad_b_out = output_bias.gradients(grad, operands.b_out, operands.scores, work.plan)
        grad_scores += more
    gradients: list[Any] = [*found._replace(scores=grad_scores), grad_b_out]
    pairs = zip(gradients, operands, strict=False)
    return [gradient.to(operand) for gradient, operand in compress(pairs, wanted)]


def _define(backend: str) -> Callable[..., tuple[Tensor, Tensor]]:
    name = f"moe_layers::experts_{backend}"

    @torch.library.custom_op(
        name, mutates_args=(), schema=f"({_SCHEMA}, bool keep) -> (Tensor, Tensor)"
    )
    def forward(*arguments: Any) -> Any:
        with no_autocast(arguments[0].device):
            return _forward(backend, _Operands(*arguments[:-1]), arguments[-1])

    @torch.library.custom_op(
        f"{name}_backward",
        mutates_args=(),
        schema=f"({_SCHEMA}, Tensor pre, Tensor grad, bool[] wanted) -> Tensor[]",
    )
    def backward(*arguments: Any) -> Any:
        with no_autocast(arguments[0].device):
            return _backward(backend, _Operands(*arguments[:-3]), *arguments[-3:])

    @forward.register_fake
    def _(*arguments: Any) -> tuple[Tensor, Tensor]:
        operands, keep = _Operands(*arguments[:-1]), arguments[-1]
        y = operands.x.new_empty(operands.x.shape, dtype=operands.dtype)
        return y, y.new_empty(operands.choices.shape[0] if keep else 0, operands.w_in.shape[1])

    @backward.register_fake
    def _(*arguments: Any) -> list[Tensor]:
        return [operand.new_empty(operand.shape) for operand in compress(arguments, arguments[-1])]

    def differentiate(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        *tensors, pre = ctx.saved_tensors
        wanted = [*ctx.needs_input_grad[:_DIFFERENTIABLE]]
        found = iter(backward(*tensors, *ctx.settings, pre, grad, wanted))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)

    forward.register_autograd(differentiate, setup_context=_remember)
    return forward


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS], output[1])
    ctx.settings = inputs[_TENSORS:-1]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient of zeros for `pre`


_OPS = {backend: _define(backend) for backend in BACKENDS if backend != "auto"}


def feed_forward(backend: str, *operands: Any) -> Tensor:
    """[T, D]: each token's sum, over its rows, of score x expert(token). See `_Operands`."""
    inputs = operands[:_DIFFERENTIABLE]
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    if backend == "cpp" and not keep and _runs_eagerly(operands[0]):
        # When decoding, the dispatcher would take as long as the kernel.
        with no_autocast(operands[0].device):
            return _forward(backend, _Operands(*operands), False)[0]
    return _OPS[backend](*operands, keep)[0]


def _runs_eagerly(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(x) is not Tensor or not x.is_cpu:
        return False
    return not (torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


@select.outside_compiled_graphs
def choose_backend(config: MoEConfig, device: torch.device, dtype: torch.dtype) -> str:
    def trial(backend: ModuleType) -> list[Tensor]:
        work, grad = _trial_problem(config, device, dtype)
        y, pre = backend.forward(work, True)
        gradients = backend.backward(work, pre, grad, Wanted(True, True, config.bias, True))
        return [y, *(gradient for gradient in gradients if gradient is not None)]

    variant = (config.activation, config.bias, config.dropout > 0, _trial_widths(config, device))
    return select.choose(config.backend, "experts", device, dtype, variant, trial)


def _trial_widths(config: MoEConfig, device: torch.device) -> tuple[int, ...]:
    """A GPU's tiles follow the widths, so these leave the same remainder as the layer's own."""
    if device.type != "cuda":
        return 144, 160
    return tuple(min(size, 1024 + size % 256) for size in (config.model_dim, config.hidden_dim))


def _trial_problem(
    config: MoEConfig, device: torch.device, dtype: torch.dtype
) -> tuple[Work, Tensor]:
    """Several tiles each way with ragged edges, an idle expert, and choices without an expert."""
    tokens, count, (width, hidden) = 300, 4, _trial_widths(config, device)
    projected = 2 * hidden if config.gated else hidden
    source: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, dtype=torch.float32, **source) * scale).to(device, dtype)

    def grid(*shape: int, step: float) -> Tensor:
        """Values whose products sum exactly, so that no back end rounds across ReLU's kink."""
        return (torch.randint(-2, 3, shape, **source) * step).to(device, dtype)

    experts = torch.rand(tokens, count, **source).argsort()[:, :2]
    choices, offsets = sort_choices(experts.masked_fill(experts == 1, count).to(device), count)
    keys = torch.randint(2**31, choices.shape, dtype=torch.int32, **source).to(device)
    work = _Operands(
        grid(tokens, width, step=1 / 2), normal(tokens, 2),
        grid(count, projected, width, step=1 / 16),
        grid(count, projected, step=1 / 4) if config.bias else None,
        normal(count, width, hidden, scale=0.1), None,
        choices, offsets, keys if config.dropout else None,
        config.activation, 0.25 if config.dropout else 0.0, dtype,
    ).work()  # fmt: skip
    return work, normal(tokens, width)
