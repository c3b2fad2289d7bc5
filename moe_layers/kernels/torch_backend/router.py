"""What the fused router's self-check compares with. Shapes are as in `kernels/ops/router.py`.

The check may run inside a caller's forward pass, so the gradient does not come from autograd.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers.kernels.ops.router import Choices, Rule, Upstream


def _shares(values: Tensor) -> Tensor:
    return values / values.sum(1, keepdim=True)


def _shares_gradient(values: Tensor, grad: Tensor) -> Tensor:
    return (grad - (grad * _shares(values)).sum(1, keepdim=True)) / values.sum(1, keepdim=True)


def _values(logits: Tensor, rule: Rule) -> Tensor:
    return logits.sigmoid() if rule.score == "sigmoid" else logits.softmax(1)


def _renormalizes(rule: Rule) -> bool:
    return rule.renormalize or rule.score == "softmax_after_top_k"


def forward(logits: Tensor, padding: Tensor | None, bias: Tensor | None, rule: Rule) -> Choices:
    values, count = _values(logits, rule), logits.shape[1]
    ranking = logits if rule.score == "softmax_after_top_k" else values
    grouped = (ranking if bias is None else ranking + bias).unflatten(1, (rule.groups, -1))
    best = grouped.topk(rule.group_rank_by).values.sum(2).topk(rule.top_groups).indices
    barred = F.one_hot(best, rule.groups).sum(1)[..., None] == 0
    kept = grouped.masked_fill(barred, -torch.inf).flatten(1).topk(rule.top_k).indices
    scores, steered = values.gather(1, kept), rule.is_steered(bias)
    both = torch.stack([kept, logits.topk(rule.top_k).indices if steered else kept])
    both = both if padding is None else both.masked_fill(padding[:, None], count)
    return Choices(
        _shares(values), _shares(scores) if _renormalizes(rule) else scores, logits.logsumexp(1),
        both[0], both[1] if steered else both[1, :0],
        F.one_hot(both, count + 1).sum((1, 2))[:, :count], kept.short(),
    )  # fmt: skip


def backward(logits: Tensor, kept: Tensor, grads: Upstream, rule: Rule) -> Tensor:
    assert grads.probs is not None and grads.log_partition is not None
    values, chosen, of_scores = _values(logits, rule), kept.long(), grads.scores
    if _renormalizes(rule):
        of_scores = _shares_gradient(values.gather(1, chosen), of_scores)
    grad = _shares_gradient(values, grads.probs).scatter_add(1, chosen, of_scores)
    if rule.score == "sigmoid":
        grad = grad * values * (1 - values)
    else:
        grad = values * _shares_gradient(values, grad)
    return grad + logits.softmax(1) * grads.log_partition[:, None]


def balance(load: Tensor, prob_sums: Tensor, per_token: int) -> tuple[Tensor, Tensor]:
    slopes = len(load) * per_token * load.float() / load.sum().square()
    return (slopes * prob_sums).sum(), slopes
