"""Allocates for, and calls, `csrc/router.cpp`. Shapes are as in `kernels/ops/router.py`."""

from typing import Any

import torch
from torch import Tensor

from moe_layers.kernels.cpp_backend.call import call, require
from moe_layers.kernels.ops.router import Choices, Rule, Upstream
from moe_layers.kernels.plans.experts import Plan

# The order of `Score` in router.h.
_SCORES = ("softmax", "softmax_after_top_k", "sigmoid")


def prepare(device: torch.device) -> None:
    require("router", device)


def fields_of(rule: Rule, count: int) -> tuple[int, ...]:
    """Those of `Rule` in router.h, up to its bias."""
    return count, rule.top_k, _SCORES.index(rule.score), *rule[2:]


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def forward(logits: Tensor, padding: Tensor | None, bias: Tensor | None, rule: Rule) -> Choices:
    found = Choices.empty(logits, rule.top_k, rule.is_steered(bias))
    call(
        "router", "router_forward", *fields_of(rule, logits.shape[1]), _contiguous(bias),
        torch.get_num_threads(), len(logits), logits.contiguous(), _contiguous(padding), *found,
    )  # fmt: skip
    return found


def _with_step(grad: Tensor | None) -> tuple[Any, int]:
    """The gradient of a sum over tokens is one row, expanded, and is not worth copying out."""
    if grad is None or grad.stride(0) == 0:
        return None if grad is None else grad[:1].contiguous(), 0
    return grad.contiguous(), grad.shape[1:].numel()


def backward(logits: Tensor, kept: Tensor, grads: Upstream, rule: Rule) -> Tensor:
    grad_logits = logits.new_empty(logits.shape)
    call(
        "router", "router_backward", *fields_of(rule, logits.shape[1]), None,
        torch.get_num_threads(), len(logits), logits.contiguous(), kept.contiguous(),
        grads.scores.contiguous(), *_with_step(grads.probs), *_with_step(grads.log_partition),
        grad_logits,
    )  # fmt: skip
    return grad_logits


def balance(load: Tensor, prob_sums: Tensor, per_token: int) -> tuple[Tensor, Tensor]:
    loss, slopes = prob_sums.new_empty(()), prob_sums.new_empty(len(load))
    operands = load.contiguous(), prob_sums.contiguous()
    call("router", "router_balance", len(load), per_token, *operands, loss, slopes)
    return loss, slopes


def sort_choices(experts: Tensor, num_experts: int, max_rows: int | None = None) -> Plan:
    """As `plans.experts.sort_choices`, by a counting sort."""
    count = experts.numel()
    rows = count if max_rows is None else min(count, max_rows)
    choices, offsets = (experts.new_empty(n, dtype=torch.int32) for n in (rows, num_experts + 1))
    flat = experts.long().contiguous()
    call("router", "router_sort", flat, count, num_experts, rows, choices, offsets)
    return Plan(choices, offsets, offsets.new_empty(0, experts.shape[1]))
