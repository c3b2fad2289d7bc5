"""The router: T tokens of width D choose k of E experts."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_layers.config import MoEConfig
from moe_layers.precision import at_least_fp32, no_autocast
from moe_layers.routing.capacity import drop_overflow
from moe_layers.routing.route import Route, count_per_expert


class _Logits(torch.autograd.Function):
    """`x @ weight.T` in fp32, without keeping an fp32 copy of `x` for backward.

    Padding is cut out on both passes, so whatever it holds reaches no gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, padding: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, padding)
        dtype = at_least_fp32(x.dtype)
        logits = x.to(dtype) @ weight.to(dtype).T
        return logits if padding is None else logits.masked_fill_(padding[:, None], 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight, padding = ctx.saved_tensors
        if padding is not None:
            x, grad = x.masked_fill(padding[:, None], 0), grad.masked_fill(padding[:, None], 0)
        wants_x, wants_weight, _ = ctx.needs_input_grad
        with no_autocast(x.device):
            grad_x = grad @ weight.to(grad.dtype) if wants_x else None
            grad_weight = grad.T @ x.to(grad.dtype) if wants_weight else None
        return grad_x, grad_weight, None


class _LogPartition(torch.autograd.Function):
    """`logsumexp`, whose gradient is the softmax that is kept anyway."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, probs: Tensor) -> Tensor:
        ctx.save_for_backward(probs)
        return logits.logsumexp(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad[:, None] * ctx.saved_tensors[0], None


class Router(nn.Module):
    def __init__(self, config: MoEConfig, **factory: Any) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.model_dim, **factory))
        self.bias = (
            nn.Parameter(torch.empty(config.num_experts, **factory))
            if config.routing.bias
            else None
        )

    def forward(self, x: Tensor, padding: Tensor | None = None) -> Route:
        config = self.config
        with no_autocast(x.device):
            logits = _Logits.apply(x, self.weight, padding)
            if self.bias is not None:
                logits = logits + self.bias
            probs = logits.softmax(-1)
            log_partition = _LogPartition.apply(logits, probs) if config.losses.z else None
            scores, experts = probs.topk(config.top_k, dim=-1)
            if config.renormalizes:
                scores = scores / scores.sum(-1, keepdim=True)
        if padding is not None:
            experts = experts.masked_fill(padding[:, None], config.num_experts)
        demand = count_per_expert(experts, config.num_experts)
        if config.capacity is not None:
            experts = drop_overflow(experts, demand, config.capacity, scores.isfinite())
        return Route(experts, scores, probs, log_partition, demand, padding)
