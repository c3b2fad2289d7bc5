"""The bias of the experts' second projection. One small matmul adds every chosen expert's, so
no kernel needs to. T tokens of width D, k choices each, E experts.
"""

import torch
from torch import Tensor

from moe_layers.kernels.plans.experts import Plan


def _experts(plan: Plan) -> Tensor:
    """[T, k]: 1 + the expert of each choice, and 0 for a choice without one."""
    return torch.searchsorted(plan.offsets, plan.rows, right=True)


def _dense(scores: Tensor, experts: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    return (
        scores.new_zeros(len(scores), count + 1).scatter_add_(1, experts, scores)[:, 1:].to(dtype)
    )


def add_(y: Tensor, bias: Tensor, scores: Tensor, plan: Plan) -> None:
    y.addmm_(_dense(scores, _experts(plan), len(bias), y.dtype), bias.to(y.dtype))


def gradients(grad: Tensor, bias: Tensor, scores: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """Of the scores and of the bias. The masks keep 0 x infinity out of both."""
    experts, unused = _experts(plan), plan.rows < 0
    grad = grad.masked_fill(unused.all(1, keepdim=True), 0)
    per_expert = grad @ bias.to(grad.dtype).T
    grad_scores = per_expert.gather(1, (experts - 1).clamp(min=0)).masked_fill_(unused, 0)
    grad_bias = _dense(scores, experts, len(bias), grad.dtype).T @ grad
    return grad_scores, grad_bias.masked_fill_((plan.offsets.diff() == 0)[:, None], 0)
