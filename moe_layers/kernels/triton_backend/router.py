"""Allocates for, and launches, the fused router. Shapes are as in `kernels/ops/router.py`."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from moe_layers.kernels.ops.router import Choices, Rule, Upstream
from moe_layers.kernels.triton_backend.device import router as kernels
from moe_layers.kernels.triton_backend.launch import aligned, on_device_of, require

_LOGITS_PER_PROGRAM = 2048

prepare = require


def _tokens_per_program(count: int, groups: int) -> int:
    lanes = next_power_of_2(groups) * next_power_of_2(count // groups)
    return min(max(_LOGITS_PER_PROGRAM // lanes, 1), 64)


def forward(logits: Tensor, padding: Tensor | None, bias: Tensor | None, rule: Rule) -> Choices:
    (tokens, count), steered = logits.shape, rule.is_steered(bias)
    programs = cdiv(tokens, block := _tokens_per_program(count, rule.groups))
    found = Choices.empty(logits, rule.top_k, steered)
    counts = found.counts.new_empty(programs, 2, count)
    with on_device_of(logits):
        if tokens:
            kernels.choose[(programs,)](
                aligned(logits), aligned(padding), aligned(bias), found.probs, found.experts,
                found.scores, found.log_partition, counts, found.unsteered if steered else None,
                found.kept, tokens,
                E=count, K=rule.top_k, SCORE=rule.score, RENORMALIZE=rule.renormalize,
                GROUPS=rule.groups, TOP_GROUPS=rule.top_groups, RANK_BY=rule.group_rank_by,
                BLOCK=block, num_warps=8,
            )  # fmt: skip
    return found._replace(counts=counts.sum(0))


def _with_step(grad: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    """The gradient of a sum over tokens is one row, expanded, and is not worth copying out."""
    if grad is None:
        return stand_in, -1
    return (aligned(grad[:1]), 0) if grad.stride(0) == 0 else (aligned(grad), 1)


def backward(logits: Tensor, kept: Tensor, grads: Upstream, rule: Rule) -> Tensor:
    (tokens, count), grad_logits = logits.shape, logits.new_empty(logits.shape)
    block = _tokens_per_program(count, 1)
    grad_probs, probs_step = _with_step(grads.probs, grad_logits)
    grad_partition, partition_step = _with_step(grads.log_partition, grad_logits)
    with on_device_of(logits):
        if tokens:
            kernels.choose_backward[(cdiv(tokens, block),)](
                aligned(logits), aligned(kept), grad_probs, aligned(grads.scores), grad_partition,
                grad_logits, tokens, probs_step, partition_step,
                E=count, K=rule.top_k, SCORE=rule.score, RENORMALIZE=rule.renormalize,
                BLOCK=block, num_warps=8,
            )  # fmt: skip
    return grad_logits


def balance(load: Tensor, prob_sums: Tensor, per_token: int) -> tuple[Tensor, Tensor]:
    loss, slopes = prob_sums.new_empty(()), torch.empty_like(prob_sums)
    with on_device_of(load):
        kernels.balance[(1,)](
            load.contiguous(), aligned(prob_sums), loss, slopes, per_token, E=len(load)
        )
    return loss, slopes
