"""What the fused router is checked against. Shapes are as in `kernels/router.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers.routing.route import count_per_expert


def forward(
    logits: Tensor, padding: Tensor, k: int, renormalize: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    probs = logits.softmax(1)
    scores, experts = probs.topk(k)
    experts = experts.masked_fill(padding[:, None], logits.shape[1])
    scores = scores / scores.sum(1, keepdim=True) if renormalize else scores
    return probs, experts, scores, count_per_expert(experts, logits.shape[1])


def backward(
    probs: Tensor, experts: Tensor, grad_probs: Tensor, grad_scores: Tensor, renormalize: bool
) -> Tensor:
    wider = F.pad(probs, (0, 1), value=1.0)  # for the choices of padding
    if renormalize:
        total = (chosen := wider.gather(1, experts)).sum(1, keepdim=True)
        grad_scores = (grad_scores - (grad_scores * chosen / total).sum(1, keepdim=True)) / total
    grad = grad_probs + torch.zeros_like(wider).scatter(1, experts, grad_scores)[:, :-1]
    return probs * (grad - (grad * probs).sum(1, keepdim=True))
