"""Plain softmax routing as one custom op, for a GPU, where each small step costs a launch.

From fp32 `logits` [T, E] it gives `probs` [T, E], `experts` and `scores` [T, k], and `demand` [E].
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from moe_layers.kernels import select

_MOST_EXPERTS = 2048  # a token's logits lie in one program's registers


@torch.library.custom_op("moe_layers::route_triton", mutates_args=())
def route(
    logits: Tensor, padding: Tensor | None, k: int, renormalize: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    padding = None if padding is None else padding.contiguous()
    found: Any = select.load("triton", "router").forward(
        logits.contiguous(), padding, k, renormalize
    )
    return found


@torch.library.custom_op("moe_layers::route_triton_backward", mutates_args=())
def _backward(
    probs: Tensor, experts: Tensor, grad_probs: Tensor, grad_scores: Tensor, renormalize: bool
) -> Tensor:
    found: Tensor = select.load("triton", "router").backward(
        probs, experts, grad_probs.contiguous(), grad_scores.contiguous(), renormalize
    )
    return found


@route.register_fake
def _(logits: Tensor, padding: Tensor | None, k: int, renormalize: bool) -> tuple[Tensor, ...]:
    scores = logits.new_empty(logits.shape[0], k)
    experts = torch.empty_like(scores, dtype=torch.long)
    return logits.new_empty(logits.shape), experts, scores, experts.new_empty(logits.shape[1])


_backward.register_fake(lambda probs, *_: torch.empty_like(probs))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[:2])
    ctx.renormalize = inputs[3]


def _differentiate(ctx: Any, grad_probs: Tensor, _: Any, grad_scores: Tensor, __: Any) -> Any:
    return _backward(*ctx.saved_tensors, grad_probs, grad_scores, ctx.renormalize), None, None, None


route.register_autograd(_differentiate, setup_context=_remember)


@select.outside_compiled_graphs
def is_available(backend: str, device: torch.device, dtype: torch.dtype, experts: int) -> bool:
    on_triton = backend == "triton" or (backend == "auto" and device.type == "cuda")
    if not on_triton or dtype != torch.float32 or experts > _MOST_EXPERTS:
        return False

    def trial(module: ModuleType) -> list[Tensor]:
        source: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
        noise, grad = torch.rand(2, 150, experts, dtype=torch.float32, **source).to(device)
        logits, k = noise.argsort(1) * (8 / experts), min(3, experts)  # far from any tie
        found = module.forward(logits.float(), noise[:, 0] < 0.2, k, True)
        return [*found, module.backward(*found[:2], grad, noise[:, :k].contiguous(), True)]

    return select.choose(backend, "router", device, dtype, experts, trial) == "triton"
