"""Softmax, top-k, renormalising and counting in one kernel. See `kernels/router.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layers.kernels.triton_backend.launch import on_device_of, require

_NUMBERS_PER_PROGRAM = 2048

prepare = require


@triton.jit(do_not_specialize=["num_tokens"])
def choose(
    logits: tl.tensor, padding: tl.tensor, probs: tl.tensor, experts: tl.tensor, scores: tl.tensor,
    counts: tl.tensor, num_tokens: tl.int32,
    E: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr,
    RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lanes, places = tl.arange(0, E_PADDED)[None, :], tl.arange(0, K_PADDED)[None, :]
    live = tokens < num_tokens
    real = live
    if padding is not None:
        real &= tl.load(padding + tokens, mask=live, other=1) == 0
    values = tl.load(logits + tokens * E + lanes, mask=live & (lanes < E), other=0.0)
    values = tl.where(lanes < E, values, float("-inf"))
    values = tl.exp(values - tl.max(values, 1, keep_dims=True))
    values /= tl.sum(values, 1, keep_dims=True)
    tl.store(probs + tokens * E + lanes, values, mask=live & (lanes < E))

    # A NaN ranks first, as in torch, so that it reaches the output. -1 is taken, -2 no expert.
    ranking = tl.where(lanes < E, tl.where(values == values, values, 2.0), -2.0)
    best = tl.zeros((BLOCK, K_PADDED), tl.int32)
    weights = tl.zeros((BLOCK, K_PADDED), tl.float32)
    for place in range(K):
        highest = tl.max(ranking, 1, keep_dims=True)
        expert = tl.min(tl.where(ranking == highest, lanes, E_PADDED), 1, keep_dims=True)
        best = tl.where(places == place, expert, best)
        weights = tl.where(places == place, tl.where(highest > 1.5, float("nan"), highest), weights)
        ranking = tl.where(lanes == expert, -1.0, ranking)
    if RENORMALIZE:
        weights /= tl.sum(weights, 1, keep_dims=True)
    tl.store(experts + tokens * K + places, tl.where(real, best, E), mask=live & (places < K))
    tl.store(scores + tokens * K + places, weights, mask=live & (places < K))
    asked = tl.sum((real & (ranking == -1.0)).to(tl.int32), 0, keep_dims=True)
    tl.store(counts + tl.program_id(0).to(tl.int64) * E + lanes, asked, mask=lanes < E)


@triton.jit(do_not_specialize=["num_tokens"])
def choose_backward(
    probs: tl.tensor, experts: tl.tensor, grad_probs: tl.tensor, grad_scores: tl.tensor,
    grad_logits: tl.tensor, num_tokens: tl.int32,
    E: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lanes, live = tl.arange(0, E_PADDED)[None, :], tokens < num_tokens
    at, inside = tokens * E + lanes, live & (lanes < E)
    values = tl.load(probs + at, mask=inside, other=0.0)
    grad = tl.zeros((BLOCK, E_PADDED), tl.float32)
    chosen = tl.zeros((BLOCK, E_PADDED), tl.float32)
    for place in range(K):
        here = lanes == tl.load(experts + tokens * K + place, mask=live, other=-1)
        grad = tl.where(here, tl.load(grad_scores + tokens * K + place, mask=live, other=0.0), grad)
        chosen = tl.where(here, 1.0, chosen)
    if RENORMALIZE:
        total = tl.sum(values * chosen, 1, keep_dims=True)
        total = tl.where(total == 0, 1.0, total)  # padding has chosen nothing
        grad = chosen * (grad - tl.sum(grad * values, 1, keep_dims=True) / total) / total
    grad += tl.load(grad_probs + at, mask=inside, other=0.0)
    tl.store(grad_logits + at, values * (grad - tl.sum(grad * values, 1, keep_dims=True)), inside)


def _sizes(count: int) -> dict[str, int]:
    padded = triton.next_power_of_2(count)
    return {
        "E": count,
        "E_PADDED": padded,
        "BLOCK": min(max(_NUMBERS_PER_PROGRAM // padded, 1), 64),
    }


def forward(
    logits: Tensor, padding: Tensor | None, k: int, renormalize: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (tokens, count), sizes = logits.shape, _sizes(logits.shape[1])
    programs = triton.cdiv(tokens, sizes["BLOCK"])
    probs, scores = torch.empty_like(logits), logits.new_empty(tokens, k)
    experts = logits.new_empty(tokens, k, dtype=torch.long)
    counts = logits.new_empty(programs, count, dtype=torch.int32)
    with on_device_of(logits):
        if tokens:
            choose[(programs,)](
                logits, padding, probs, experts, scores, counts, tokens,
                K=k, K_PADDED=triton.next_power_of_2(k), RENORMALIZE=renormalize, **sizes,
            )  # fmt: skip
    return probs, experts, scores, counts.sum(0)


def backward(
    probs: Tensor, experts: Tensor, grad_probs: Tensor, grad_scores: Tensor, renormalize: bool
) -> Tensor:
    grad_logits, sizes = torch.empty_like(probs), _sizes(probs.shape[1])
    with on_device_of(probs):
        if len(probs):
            choose_backward[(triton.cdiv(len(probs), sizes["BLOCK"]),)](
                probs, experts, grad_probs, grad_scores, grad_logits, len(probs),
                K=experts.shape[1], RENORMALIZE=renormalize, **sizes,
            )  # fmt: skip
    return grad_logits
