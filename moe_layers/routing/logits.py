"""Logits in at least fp32. T tokens of width D, E experts."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layers.kernels.exporting import exporting
from moe_layers.kernels.precision import at_least_fp32, no_autocast
from moe_layers.kernels.select import outside_compiled_graphs
from moe_layers.routing.route import without_padding

_FIRST_SCALE, _LARGEST_SCALE = 2.0, 100.0
_EXACT_PAIRS = (
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
    (torch.bfloat16, torch.float32),
)


def _uses_tensor_cores(x: Tensor, weight: Tensor) -> bool:
    """Where the product of two numbers is exact in fp32, they lose nothing against fp32 copies."""
    exact = (x.dtype, weight.dtype) in _EXACT_PAIRS
    return exact and not exporting() and _has_fp32_output(x.device)


@outside_compiled_graphs
def _has_fp32_output(device: torch.device) -> bool:
    """Whether `torch.mm` takes `out_dtype` here. The meta device stands for a GPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "meta"


def bf16_pieces(weight: Tensor) -> Tensor:
    """[3E, D]: three bf16 matrices whose sum is exactly the fp32 `weight`."""

    def leading(values: Tensor) -> Tensor:
        """By a mask: Inductor would drop a cast to bf16 and back, and with it both other pieces."""
        return (values.view(torch.int32) & -0x10000).view(torch.float32)

    rest = weight - (high := leading(weight))
    return torch.cat([high, middle := leading(rest), rest - middle]).bfloat16()


def _product(x: Tensor, weight: Tensor, padding: Tensor | None) -> Tensor:
    dtype = at_least_fp32(x.dtype)
    if not _uses_tensor_cores(x, weight):
        logits = x.to(dtype) @ weight.to(dtype).T
    elif weight.dtype == x.dtype:
        logits = torch.mm(x, weight.T, out_dtype=dtype)
    else:  # under autocast
        pieces = bf16_pieces(weight)
        logits = torch.mm(x, pieces.T, out_dtype=dtype).unflatten(1, (3, -1)).sum(1)
    return without_padding(logits, padding)


def _weight_gradient(grad: Tensor, rounded: Tensor, x: Tensor) -> Tensor:
    """`grad.T @ x` on tensor cores, summed in fp32."""
    if x.dtype == torch.bfloat16 or len(x) == 0:
        return torch.mm(rounded.T, x, out_dtype=grad.dtype)
    # A token's share of a loss can be too small for fp16 where the sum over tokens is not.
    scale = 2**14 / grad.abs().amax().clamp(min=1e-30)
    return torch.mm((grad * scale).half().T, x, out_dtype=grad.dtype) / scale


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
            if _uses_tensor_cores(x, weight):  # they take the gradient rounded, as in any Linear
                rounded = grad.to(x.dtype)
                grad_x = rounded @ weight.to(x.dtype) if wants_x else None
                grad_weight = _weight_gradient(grad, rounded, x) if wants_weight else None
            else:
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
