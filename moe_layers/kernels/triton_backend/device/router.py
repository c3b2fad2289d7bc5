"""The fused router. Shapes are as in `kernels/ops/router.py`.

A program takes BLOCK tokens. A token's experts lie in lanes, with the number of groups and each
group's size padded to a power of two.
"""

import triton
import triton.language as tl

_TAKEN = tl.constexpr(float("-inf"))
_BARRED, _LOWEST = tl.constexpr(-3.2e38), tl.constexpr(-3e38)


@triton.jit
def _lanes(E: tl.constexpr, GROUPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[1, lanes]: each lane's expert, and whether it has one."""
    SIZE: tl.constexpr = E // GROUPS
    PADDED: tl.constexpr = triton.next_power_of_2(SIZE)
    lanes = tl.arange(0, triton.next_power_of_2(GROUPS) * PADDED)[None, :]
    if GROUPS == 1 or SIZE == PADDED:  # the compiler must see that these are contiguous
        experts, exists = lanes, lanes < E
    else:
        experts = lanes // PADDED * SIZE + lanes % PADDED
        exists = (lanes // PADDED < GROUPS) & (lanes % PADDED < SIZE)
    return experts, exists


@triton.jit
def _softmax(values: tl.tensor, among: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """With the logsumexp."""
    values = tl.where(among, values, float("-inf"))
    highest = tl.max(values, 1, keep_dims=True)
    values = tl.exp(values - highest)
    total = tl.sum(values, 1, keep_dims=True)
    return values / total, highest + tl.log(total)


@triton.jit
def _log_scores(logits: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """Up to a constant per token. Their softmax gives the shares of scores that would underflow."""
    if SCORE == "sigmoid":
        logits = tl.where(logits < 0, logits, 0.0) - tl.log(1 + tl.exp(-tl.abs(logits)))
    return logits


@triton.jit
def _softmax_gradient(probs: tl.tensor, grad: tl.tensor) -> tl.tensor:
    return probs * (grad - tl.sum(grad * probs, 1, keep_dims=True))


@triton.jit
def _rankable(values: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """A NaN ranks first, as in torch, so that it reaches the output."""
    ranking = tl.where(values == values, tl.maximum(values, _LOWEST), float("inf"))
    return tl.where(exists, ranking, _TAKEN)


@triton.jit
def _take_best(ranking: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of each row: the highest value, a mask of the first lane that has it, and what is left."""
    lanes = tl.arange(0, ranking.shape[1])[None, :]
    highest = tl.max(ranking, 1, keep_dims=True)
    best = lanes == tl.min(tl.where(ranking == highest, lanes, ranking.shape[1]), 1, keep_dims=True)
    return highest, best, tl.where(best, _TAKEN, ranking)


@triton.jit
def _within_best_groups(
    ranking: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, RANK_BY: tl.constexpr
) -> tl.tensor:
    BLOCK: tl.constexpr = ranking.shape[0]
    PADDED: tl.constexpr = triton.next_power_of_2(GROUPS)
    SIZE: tl.constexpr = ranking.shape[1] // PADDED
    left, sums = (
        tl.reshape(ranking, (BLOCK * PADDED, SIZE)),
        tl.zeros((BLOCK * PADDED, 1), tl.float32),
    )
    for _ in range(RANK_BY):
        highest, _best, left = _take_best(left)
        sums += highest
    groups = _rankable(tl.reshape(sums, (BLOCK, PADDED)), tl.arange(0, PADDED)[None, :] < GROUPS)
    for _ in range(TOP_GROUPS):
        _highest, _group, groups = _take_best(groups)
    allowed = tl.broadcast_to((groups == _TAKEN)[:, :, None], (BLOCK, PADDED, SIZE))
    return tl.where(tl.reshape(allowed, ranking.shape), ranking, tl.minimum(ranking, _BARRED))


@triton.jit
def _top_k(
    ranking: tl.tensor, values: tl.tensor, lane_experts: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The chosen experts and their `values`, best first, and a mask of their lanes."""
    places = tl.arange(0, triton.next_power_of_2(K))[None, :]
    experts = tl.zeros((ranking.shape[0], places.shape[1]), tl.int32)
    picked, left = tl.zeros(experts.shape, tl.float32), ranking
    for place in range(K):
        _, best, left = _take_best(left)
        expert = tl.sum(tl.where(best, lane_experts, 0), 1, keep_dims=True)
        value = tl.sum(tl.where(best, values, 0.0), 1, keep_dims=True)
        experts = tl.where(places == place, expert, experts)
        picked = tl.where(places == place, value, picked)
    return experts, picked, left != ranking


@triton.jit(do_not_specialize=["num_tokens"])
def choose(
    logits: tl.tensor, padding: tl.tensor, bias: tl.tensor, probs: tl.tensor, experts: tl.tensor,
    scores: tl.tensor, log_partition: tl.tensor, counts: tl.tensor, unsteered: tl.tensor,
    kept: tl.tensor, num_tokens: tl.int32,
    E: tl.constexpr, K: tl.constexpr, SCORE: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, RANK_BY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`counts` is [programs, 2, E]: of `experts`, and of the `unsteered` choices."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lanes, exists = _lanes(E, GROUPS)
    live = tokens < num_tokens
    real = live
    if padding is not None:
        real &= tl.load(padding + tokens, mask=live, other=1) == 0
    raw = tl.load(logits + tokens * E + lanes, mask=live & exists, other=0.0)
    shares, logsumexp = _softmax(raw, exists)
    tl.store(log_partition + tokens, logsumexp, mask=live)
    if SCORE == "sigmoid":
        values = tl.sigmoid(raw)
        shares, _total = _softmax(_log_scores(raw, SCORE), exists)
    else:
        values = raw if SCORE == "softmax_after_top_k" else shares
    tl.store(probs + tokens * E + lanes, shares, mask=live & exists)

    ranking = raw if unsteered is None else values
    if bias is not None:
        ranking += tl.load(bias + lanes, mask=exists, other=0.0)
    ranking = _rankable(ranking, exists)
    if GROUPS > 1:
        ranking = _within_best_groups(ranking, GROUPS, TOP_GROUPS, RANK_BY)
    SHARES: tl.constexpr = RENORMALIZE or SCORE == "softmax_after_top_k"
    chosen, weights, asked = _top_k(ranking, raw if SHARES else values, lanes, K)
    places = tl.arange(0, chosen.shape[1])[None, :]
    if SHARES:
        weights, _ = _softmax(_log_scores(weights, SCORE), places < K)
    at, inside = tokens * K + places, live & (places < K)
    tl.store(experts + at, tl.where(real, chosen, E), mask=inside)
    tl.store(kept + at, chosen, mask=inside)
    tl.store(scores + at, weights, mask=inside)
    own_counts = counts + tl.program_id(0).to(tl.int64) * 2 * E + lanes
    tl.store(own_counts, tl.sum((real & asked).to(tl.int32), 0, keep_dims=True), mask=exists)
    if unsteered is not None:
        chosen, _weights, asked = _top_k(_rankable(raw, exists), raw, lanes, K)
        tl.store(unsteered + at, tl.where(real, chosen, E), mask=inside)
    tl.store(own_counts + E, tl.sum((real & asked).to(tl.int32), 0, keep_dims=True), mask=exists)


@triton.jit(do_not_specialize=["num_tokens", "probs_step", "partition_step"])
def choose_backward(
    logits: tl.tensor, kept: tl.tensor, grad_probs: tl.tensor, grad_scores: tl.tensor,
    grad_partition: tl.tensor, grad_logits: tl.tensor, num_tokens: tl.int32,
    probs_step: tl.int32, partition_step: tl.int32,
    E: tl.constexpr, K: tl.constexpr, SCORE: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A step is 1 for a gradient with a row per token, 0 for one common row, and -1 for none."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lanes, exists = _lanes(E, 1)
    live = tokens < num_tokens
    raw = tl.load(logits + tokens * E + lanes, mask=live & exists, other=0.0)
    of_probs = tl.load(
        grad_probs + tokens * probs_step * E + lanes,
        mask=live & exists & (probs_step >= 0),
        other=0.0,
    )
    of_scores, chosen = tl.zeros(raw.shape, tl.float32), tl.zeros(raw.shape, tl.int1)
    for place in range(K):
        here = lanes == tl.load(kept + tokens * K + place, mask=live, other=0)
        found = tl.load(grad_scores + tokens * K + place, mask=live, other=0.0)
        of_scores, chosen = tl.where(here, found, of_scores), chosen | here

    softmax, _ = _softmax(raw, exists)
    logs, shares = _log_scores(raw, SCORE), softmax
    if SCORE == "sigmoid":
        shares, _sum = _softmax(logs, exists)
    if RENORMALIZE or SCORE == "softmax_after_top_k":
        weights, _total = _softmax(logs, chosen)
        grad = _softmax_gradient(shares, of_probs) + _softmax_gradient(weights, of_scores)
    elif SCORE == "sigmoid":
        grad = _softmax_gradient(shares, of_probs) + of_scores * tl.sigmoid(raw)
    else:
        grad = _softmax_gradient(shares, of_probs + of_scores)
    if SCORE == "sigmoid":  # so far by the log-scores
        grad *= tl.sigmoid(-raw)
    if partition_step >= 0:
        grad += softmax * tl.load(grad_partition + tokens * partition_step, mask=live, other=0.0)
    tl.store(grad_logits + tokens * E + lanes, grad, mask=live & exists)


@triton.jit(do_not_specialize=["load", "per_token"])
def balance(
    load: tl.tensor, prob_sums: tl.tensor, loss: tl.tensor, slopes: tl.tensor, per_token: tl.int32,
    E: tl.constexpr,
) -> None:  # fmt: skip
    """The balance loss, and its derivative by `prob_sums`."""
    lanes, exists = _lanes(E, 1)
    counts = tl.load(load + lanes, mask=exists, other=0)
    total = tl.sum(counts)
    share = counts.to(tl.float32) / tl.maximum(total, 1).to(tl.float32)
    slope = E * share / tl.maximum(total // per_token, 1).to(tl.float32)
    tl.store(slopes + lanes, slope, mask=exists)
    tl.store(loss, tl.sum(slope * tl.load(prob_sums + lanes, mask=exists, other=0.0)))
