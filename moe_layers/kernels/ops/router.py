"""Scores, groups, top-k, renormalising and counting as one custom op, and the balance loss as
another. They are for a GPU, where each small step costs a launch.

T tokens choose k of E experts by their fp32 `logits` [T, E].
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layers.kernels import select
from moe_layers.kernels.ops.derivatives import not_differentiable

_MOST_EXPERTS = 2048  # a token's logits lie in one program's registers


class Rule(NamedTuple):
    """How to choose. The fields mean what those of `Routing` do."""

    top_k: int
    score: str  # softmax, softmax_after_top_k or sigmoid
    renormalize: bool
    groups: int = 1
    top_groups: int = 1
    group_rank_by: int = 1

    def is_steered(self, bias: Tensor | None) -> bool:
        """Whether the choices may differ from those by the scores alone."""
        return bias is not None or self.groups > 1


class Choices(NamedTuple):
    probs: Tensor  # [T, E], summing to 1
    scores: Tensor  # [T, k]
    log_partition: Tensor  # [T], the logsumexp of the logits
    experts: Tensor  # [T, k] int64, best first; E on padding
    unsteered: Tensor  # [T, k] int64, by the scores alone; [0, k] where they are `experts`
    counts: Tensor  # [2, E] int64, of `experts` and of the unsteered choices
    kept: Tensor  # [T, k] int16: the choices, of padding too, in little memory for backward

    @staticmethod
    def empty(logits: Tensor, k: int, steered: bool) -> "Choices":
        (tokens, count), new = logits.shape, logits.new_empty
        return Choices(
            new(tokens, count), new(tokens, k), new(tokens), new(tokens, k, dtype=torch.long),
            new(tokens if steered else 0, k, dtype=torch.long), new(2, count, dtype=torch.long),
            new(tokens, k, dtype=torch.int16),
        )  # fmt: skip


class Upstream(NamedTuple):
    """The gradients of the first fields of `Choices`."""

    probs: Tensor | None
    scores: Tensor
    log_partition: Tensor | None


_CHOICES = ", ".join(["Tensor"] * len(Choices._fields))
_RULE = "int top_k, str score, bool renormalize, int groups, int top_groups, int group_rank_by"


@torch.library.custom_op(
    "moe_layers::route_triton",
    mutates_args=(),
    schema=f"(Tensor logits, Tensor? padding, Tensor? bias, {_RULE}) -> ({_CHOICES})",
)
def _route(logits: Tensor, padding: Tensor | None, bias: Tensor | None, *rule: Any) -> Any:
    return (*select.load("triton", "router").forward(logits, padding, bias, Rule(*rule)),)


@torch.library.custom_op(
    "moe_layers::route_triton_backward",
    mutates_args=(),
    schema="(Tensor logits, Tensor kept, Tensor? grad_probs, Tensor grad_scores, "
    f"Tensor? grad_log_partition, {_RULE}) -> Tensor",
)
def _route_backward(logits: Tensor, kept: Tensor, *rest: Any) -> Any:
    grads, rule = Upstream(*rest[:3]), Rule(*rest[3:])
    return select.load("triton", "router").backward(logits, kept, grads, rule)


@_route.register_fake
def _(logits: Tensor, padding: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
    rule = Rule(*settings)
    return (*Choices.empty(logits, rule.top_k, rule.is_steered(bias)),)


_route_backward.register_fake(lambda logits, *_: logits.new_empty(logits.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, _padding, _bias, *ctx.rule = inputs
    ctx.save_for_backward(logits, Choices(*output).kept)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    (logits, kept), upstream = ctx.saved_tensors, Upstream(*grads[:3])
    if upstream.scores is None:
        upstream = upstream._replace(scores=logits.new_zeros(kept.shape))
    with torch.no_grad():
        found = _route_backward(logits, kept, *upstream, *ctx.rule)
    return *not_differentiable([found], [logits, *upstream]), *[None] * (2 + len(ctx.rule))


_route.register_autograd(_differentiate, setup_context=_save)


def route(logits: Tensor, padding: Tensor | None, bias: Tensor | None, rule: Rule) -> Choices:
    """`padding` is [T] bool. `bias` is the balancing bias, [E] fp32."""
    return Choices(*_route(logits, padding, bias, *rule))


@torch.library.custom_op("moe_layers::balance_triton", mutates_args=())
def _balance(load: Tensor, prob_sums: Tensor, per_token: int) -> tuple[Tensor, Tensor]:
    found: Any = select.load("triton", "router").balance(load, prob_sums, per_token)
    return found


def _save_slopes(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate_balance(ctx: Any, grad: Tensor | None, _: Any) -> Any:
    return None, None if grad is None else grad * ctx.saved_tensors[0], None


_balance.register_fake(lambda load, sums, _: (sums.new_empty(()), torch.empty_like(sums)))
_balance.register_autograd(_differentiate_balance, setup_context=_save_slopes)


def balance_loss(load: Tensor, prob_sums: Tensor, per_token: int) -> Tensor:
    """From each expert's count of choices, `per_token` a token, and its summed probability."""
    loss: Tensor = _balance(load, prob_sums, per_token)[0]
    return loss


@select.outside_compiled_graphs
def is_available(
    backend: str, device: torch.device, experts: int, padded: bool, biased: bool, *rule: Any
) -> bool:
    """Whether the Triton router is to run. `auto` checks it once for each such kind of call."""
    on_triton = backend == "triton" or (backend == "auto" and device.type == "cuda")
    if not on_triton or experts > _MOST_EXPERTS:
        return False

    def trial(module: ModuleType) -> list[Tensor]:
        return self_check_results(module, device, experts, padded, biased, Rule(*rule))

    variant = (experts, padded, biased, rule)
    return select.choose(backend, "router", device, torch.float32, variant, trial) == "triton"


def self_check_results(
    module: ModuleType, device: torch.device, experts: int, padded: bool, biased: bool, rule: Rule
) -> list[Tensor]:
    """Every result of a back end's router on fixed logits."""
    source: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    logits, nudge, grad = torch.randn(3, 150, experts, dtype=torch.float32, **source)
    bias = 0.1 * grad[0] if biased else None
    # Two right routers may settle a near tie differently, so such tokens are left out.
    up, down = (
        select.load("torch", "router").forward(logits + step * nudge, None, bias, rule)
        for step in (1e-3, -1e-3)
    )
    clear = (up.experts == down.experts).all(1)
    logits, grad = logits[clear].to(device), grad[clear].to(device)
    padding = grad[:, 0] > 1 if padded else None
    found = module.forward(logits, padding, None if bias is None else bias.to(device), rule)
    upstream = Upstream(grad, grad[:, : rule.top_k].contiguous(), grad[:, 0].contiguous())
    # Added to `grad`, because with one choice in all, the router's gradient is mere rounding.
    grad_logits = module.backward(logits, found.kept, upstream, rule) + 0.01 * grad
    return [*found, grad_logits, *module.balance(found.counts[1], found.probs.sum(0), rule.top_k)]
