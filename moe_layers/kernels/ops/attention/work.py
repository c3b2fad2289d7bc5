"""What the attention's back ends are given.

Each back end has two modules, both with `prepare(device)`, `empty(like, *shape)` and
`row_dots(upstream)`:

- `attention`, for a layout: `forward(work, plan, out, lse)` and `backward(work, plan_for, upstream,
  grad_q)`, which returns the gradients of k and v. Each task of a `Schedule` writes its own rows of
  the flat results, so there are no atomics.
- `selected`, for each token's own blocks: the same, with a `Selection` in place of the plans.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layers.kernels.plans.schedule import Schedule

PlanFor = Callable[[bool], Schedule]  # takes whether the tasks own the keys


class Work(NamedTuple):
    q: Tensor  # [batch, heads, queries, dim]; like k and v, contiguous in the last dimension alone
    k: Tensor  # [batch, fewer heads, keys, dim]
    v: Tensor  # [batch, as many heads as k, keys, any width]
    bias: Tensor | None  # fp32, expanded to [batch, heads, queries, keys]
    padding: Tensor | None  # [batch, keys] bool
    keys: Tensor | None  # [batch, heads, queries] int32, under dropout
    block: int
    causal: bool
    scale: float
    dropout: float
    softcap: float = 0.0  # 0 is none
    window: int = 0  # a query sees keys that are nearer than this. 0 is none.
    first_tokens: int = 0  # of a document, which are seen from outside the window too


class Upstream(NamedTuple):
    grad: Tensor  # [batch, heads, queries, the values' width], contiguous like `out`
    out: Tensor
    # [batch, heads, queries, 2]: the highest score, and the logsumexp of the scores less that. In
    # one number, a bias of -1e9 would swallow the second. (+inf, 0) where nothing is seen.
    lse: Tensor


def whole_rows(result: Tensor, plan: Schedule, *shape: int) -> Tensor:
    """A flat gradient in its `shape`, after the parts of its cut rows have been summed."""
    if len(plan.merged):
        result[plan.merged] = result[plan.parts].sum(1)
    return result[: torch.Size(shape).numel()].view(*shape, result.shape[1])


def key_gradients(
    work: Work, plan: Schedule, run: Callable[[Tensor, Tensor], None]
) -> tuple[Tensor, Tensor]:
    """For tasks that own the keys. `run` fills flat gradients, one for each query head."""
    (batch, heads, queries, _), (_, key_heads, keys, _) = work.q.shape, work.k.shape
    make = work.k.new_empty if queries == keys else work.k.new_zeros  # some may have no task
    flat = [make(plan.rows, x.shape[3]) for x in (work.k, work.v)]
    if len(plan.tasks):
        run(*flat)
    shape = plan.planes, batch, key_heads, heads // key_heads, keys
    found = (whole_rows(one, plan, *shape) for one in flat)
    is_single = plan.planes == 1 and heads == key_heads
    grad_k, grad_v = (one[0, :, :, 0] if is_single else one.sum((0, 3)) for one in found)
    return grad_k, grad_v
