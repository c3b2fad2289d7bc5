"""The fused feed-forward as custom ops, one pair for each back end.

T tokens of width D; E experts of hidden width H; R rows (see `Plan`); P is 2H when the
activation has a gate, and H otherwise.

A back end is a module with `prepare(device)`, `forward(work, keep)` and
`backward(work, pre, grad, wanted)`. Only the input, the pre-activation, the scores and the indices
are kept between the two.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layers.config import ACTIVATIONS, BACKENDS, MoEConfig
from moe_layers.kernels import select
from moe_layers.precision import at_least_fp32, no_autocast
from moe_layers.routing.plan import Plan, make_plan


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


_OPERANDS = (
    "Tensor x, Tensor scores, Tensor w_in, Tensor? b_in, Tensor w_out, Tensor tokens, "
    "Tensor offsets, Tensor rows, Tensor? keys, str activation, float dropout, ScalarType dtype"
)
_TENSOR_OPERANDS = 9


def _work(*operands: Any) -> Work:
    """Casting inside the op keeps autocast's copies of the weights out of what is saved."""
    x, scores, w_in, b_in, w_out, tokens, offsets, rows, keys, activation, dropout, dtype = operands

    def cast(tensor: Any) -> Any:
        return None if tensor is None else tensor.to(dtype).contiguous()

    return Work(
        cast(x), scores.to(at_least_fp32(dtype)).contiguous(), cast(w_in), cast(b_in), cast(w_out),
        Plan(tokens, offsets, rows), keys, *ACTIVATIONS[activation], dropout,
    )  # fmt: skip


def _define(backend: str) -> Callable[..., tuple[Tensor, Tensor]]:
    name = f"moe_layers::experts_{backend}"

    @torch.library.custom_op(
        name, mutates_args=(), schema=f"({_OPERANDS}, bool keep) -> (Tensor, Tensor)"
    )
    def forward(*arguments: Any) -> Any:
        *operands, keep = arguments
        return select.load(backend, "experts").forward(_work(*operands), keep)

    @torch.library.custom_op(
        f"{name}_backward",
        mutates_args=(),
        schema=f"({_OPERANDS}, Tensor pre, Tensor grad, bool[] wanted) -> Tensor[]",
    )
    def backward(*arguments: Any) -> Any:
        *operands, pre, grad, wanted = arguments
        gradients = select.load(backend, "experts").backward(
            _work(*operands), pre, grad.contiguous(), Wanted(*wanted)
        )
        return [gradient for gradient in gradients if gradient is not None]

    @forward.register_fake
    def _(*arguments: Any) -> tuple[Tensor, Tensor]:
        x, scores, w_in, *_, dtype, keep = arguments
        pre = x.new_empty(scores.shape[0] if keep else 0, w_in.shape[1], dtype=dtype)
        return x.new_empty(x.shape, dtype=dtype), pre

    @backward.register_fake
    def _(*arguments: Any) -> list[Tensor]:
        *operands, _pre, _grad, wanted = arguments
        inputs = zip(_work(*operands), _returned(Wanted(*wanted)), strict=False)
        return [torch.empty_like(tensor) for tensor, returned in inputs if returned]  # type: ignore[arg-type]

    def differentiate(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        *tensors, pre = ctx.saved_tensors
        wants_x, _, *wants_weights = ctx.needs_input_grad[:5]
        wanted = Wanted(wants_x, *wants_weights)
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        with no_autocast(grad.device):
            found = iter(backward(*tensors, *ctx.settings, pre, grad, list(wanted)))
        gradients = [next(found) if returned else None for returned in _returned(wanted)]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

    forward.register_autograd(differentiate, setup_context=_remember)
    return forward


def _returned(wanted: Wanted) -> tuple[bool, ...]:
    return wanted.x, True, wanted.w_in, wanted.b_in, wanted.w_out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_TENSOR_OPERANDS], output[1])
    ctx.settings = inputs[_TENSOR_OPERANDS:-1]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient of zeros for `pre`


_OPS = {backend: _define(backend) for backend in BACKENDS if backend != "auto"}


def feed_forward(
    backend: str,
    x: Tensor,
    scores: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_out: Tensor,
    plan: Plan,
    keys: Tensor | None,
    activation: str,
    dropout: float,
    dtype: torch.dtype,
) -> Tensor:
    """[T, D]: each token's sum, over its rows, of score x expert(token)."""
    inputs = (x, scores, w_in, b_in, w_out)
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    return _OPS[backend](*inputs, *plan, keys, activation, dropout, dtype, keep)[0]


def choose_backend(config: MoEConfig, device: torch.device, dtype: torch.dtype) -> str:
    def trial(backend: ModuleType) -> list[Tensor]:
        work, grad = _trial_problem(config, device, dtype)
        y, pre = backend.forward(work, True)
        gradients = backend.backward(work, pre, grad, Wanted(True, True, config.bias, True))
        return [y, *(gradient for gradient in gradients if gradient is not None)]

    variant = (config.activation, config.bias, config.dropout > 0)
    return select.choose(config.backend, "experts", device, dtype, variant, trial)


def _trial_problem(
    config: MoEConfig, device: torch.device, dtype: torch.dtype
) -> tuple[Work, Tensor]:
    """Several tiles each way with ragged edges, an idle expert, and choices without an expert."""
    tokens, width, hidden, count = 300, 144, 160, 4
    projected = 2 * hidden if config.gated else hidden
    source: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, dtype=torch.float32, **source) * scale).to(device, dtype)

    def grid(*shape: int, step: float) -> Tensor:
        """Values whose products sum exactly, so that no back end rounds across ReLU's kink."""
        return (torch.randint(-2, 3, shape, **source) * step).to(device, dtype)

    experts = torch.rand(tokens, count, **source).argsort()[:, :2]
    plan, _ = make_plan(experts.masked_fill(experts == 1, count).to(device), count)
    keys = torch.randint(2**31, plan.tokens.shape, dtype=torch.int32, **source).to(device)
    work = _work(
        grid(tokens, width, step=1 / 2), normal(len(keys)),
        grid(count, projected, width, step=1 / 16),
        grid(count, projected, step=1 / 4) if config.bias else None,
        normal(count, width, hidden, scale=0.1), *plan, keys if config.dropout else None,
        config.activation, 0.25 if config.dropout else 0.0, dtype,
    )  # fmt: skip
    return work, normal(tokens, width)
