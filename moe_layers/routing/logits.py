"""Logits in at least fp32. T tokens of width D, E experts."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layers.kernels.exporting import exporting
from moe_layers.kernels.precision import at_least_fp32, no_autocast
from moe_layers.routing.route import without_padding

_FIRST_SCALE, _LARGEST_SCALE = 2.0, 100.0


def _product(x: Tensor, weight: Tensor, padding: Tensor | None) -> Tensor:
    dtype = at_least_fp32(x.dtype)
    return without_padding(x.to(dtype) @ weight.to(dtype).T, padding)


class _Product(torch.autograd.Function):
    """`x @ weight.T` in fp32, without keeping an fp32 copy of `x` for backward.

    Padding is cut out on both passes, so whatever it holds reaches no gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, padding: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, padding)
        return _product(x, weight, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight, padding = ctx.saved_tensors
        x, grad = without_padding(x, padding), without_padding(grad, padding)
        wants_x, wants_weight, _ = ctx.needs_input_grad
        with no_autocast(x.device):
            grad_x = grad @ weight.to(grad.dtype) if wants_x else None
            grad_weight = grad.T @ x.to(grad.dtype) if wants_weight else None
        return grad_x, grad_weight, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None) -> Tensor:
    plain = exporting() or not torch.is_grad_enabled()
    logits: Tensor = (_product if plain else _Product.apply)(x, weight, padding)
    return logits if bias is None else logits + bias


class Cosine(nn.Module):
    """The cosine between a projected token and each expert's vector, times a learned scale."""

    def __init__(self, model_dim: int, dim: int, **factory: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(dim, model_dim, **factory))
        self.bias = nn.Parameter(torch.empty(dim, **factory))
        self.log_scale = nn.Parameter(torch.empty(1, **factory))

    def reset_scale_and_bias(self) -> None:
        nn.init.zeros_(self.bias)
        nn.init.constant_(self.log_scale, math.log(_FIRST_SCALE))

    def forward(self, x: Tensor, vectors: Tensor, padding: Tensor | None) -> Tensor:
        tokens = linear(x, self.weight, self.bias, padding)
        # At zero there is no direction, and the gradient would be 1 / eps.
        tokens = F.normalize(tokens, dim=1) * (tokens != 0).any(1, keepdim=True)
        scale = self.log_scale.to(tokens.dtype).clamp(max=math.log(_LARGEST_SCALE)).exp()
        return tokens @ F.normalize(vectors.to(tokens.dtype), dim=1).T * scale
