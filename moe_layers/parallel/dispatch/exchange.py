"""Send tokens to the ranks that hold their experts, and sum what comes back.

T tokens of width D, k choices each, W ranks. A token goes once to each rank that holds a piece of
any of its experts. That rank combines those experts, so one row comes back from it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_layers.config import MoEConfig
from moe_layers.kernels.plans.experts import sort_choices
from moe_layers.options import ConfigError
from moe_layers.parallel.dispatch.traffic import Traffic
from moe_layers.parallel.dispatch.transfer import Path, Transfer
from moe_layers.parallel.groups import Group, Groups, size_of
from moe_layers.routing.route import count_per_expert

# (tokens, local experts, scores, the number of real choices if it is known) -> combined output
RunExperts = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]


def exchange_group(groups: Groups) -> Group:
    return groups.expert if groups.expert_and_tensor is None else groups.expert_and_tensor


def check_exchange(config: MoEConfig, groups: Groups) -> None:
    ranks, per_node = size_of(exchange_group(groups)), config.exchange.ranks_per_node
    if per_node and per_node < ranks and ranks % per_node:
        raise ConfigError(
            f"exchange.ranks_per_node={per_node} is not allowed: "
            f"use a divisor of the {ranks} ranks that exchange tokens"
        )


def _sum_by_token(rows: Tensor, tokens: Tensor, count: int) -> Tensor:
    """`index_add`, but without atomics, so that the bits repeat."""
    if len(rows) == 0:
        return rows.new_zeros(count, rows.shape[1])
    sorted_tokens, order = tokens.sort(stable=True)
    starts = torch.searchsorted(sorted_tokens, torch.arange(count, device=rows.device).int())
    return F.embedding_bag(order, rows.contiguous(), starts, mode="sum")


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.count = len(x)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_by_token(grad, ctx.saved_tensors[0], ctx.count), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(tokens)
        return _sum_by_token(rows, tokens, count)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.saved_tensors[0]), None, None


def _address(experts: Tensor, per_rank: int, holders: int, copies: int) -> tuple[Tensor, Tensor]:
    """Tokens in order of destination, and [2, W]: the rows and the choices for each rank.

    Each of the `holders` of `per_rank` experts is `copies` neighbouring tensor ranks.
    """
    holder = experts // per_rank  # a choice without an expert gets `holders`
    distinct = holder.sort(dim=1).values
    distinct[:, 1:].masked_fill_(distinct[:, 1:] == distinct[:, :-1], holders)
    ranks = distinct[:, :, None] * copies + torch.arange(copies, device=experts.device)
    order, offsets = sort_choices(ranks.flatten(1).clamp(max=holders * copies), holders * copies)
    choices = count_per_expert(holder, holders)[:, None].expand(-1, copies).flatten()
    return order // (experts.shape[1] * copies), torch.stack([offsets.diff().long(), choices])


def _share_counts(counts: list[Tensor], needs_grad: bool, group: Group) -> tuple[Tensor, bool]:
    """[chunks, 2, from, to], and whether any rank needs a gradient. The one read by the host."""
    mine = F.pad(torch.stack(counts).flatten(), (0, 1), value=needs_grad)
    everyone = mine.new_empty(size_of(group) * len(mine))
    dist.all_gather_into_tensor(everyone, mine, group)
    table = everyone.cpu().view(size_of(group), -1)
    matrices = table[:, :-1].unflatten(1, (len(counts), 2, -1)).permute(1, 2, 0, 3)
    return matrices, bool(table[:, -1].any())


def exchange(
    x: Tensor,
    experts: Tensor,
    scores: Tensor,
    run: RunExperts,
    config: MoEConfig,
    groups: Groups,
    traffic: Traffic,
) -> Tensor:
    group, holders = exchange_group(groups), size_of(groups.expert)
    if size_of(group) == 1:
        return run(x, experts, scores, None)
    per_rank, copies, k = config.num_experts // holders, size_of(group) // holders, scores.shape[1]
    first_expert, chunks = group.rank() // copies * per_rank, config.exchange.chunks
    addressed = [_address(part, per_rank, holders, copies) for part in experts.tensor_split(chunks)]
    # Floats hold experts' numbers exactly, so they travel in one message with the scores.
    labels = torch.cat([scores, experts.to(scores.dtype)], dim=1)
    with traffic.timing():
        counts, needs_grad = _share_counts(
            [counts for _, counts in addressed], x.requires_grad or labels.requires_grad, group
        )
    if needs_grad:  # then every rank must take part in backward, or the others would wait for it
        labels.requires_grad_()

    paths = [Path(group, rows, config.exchange.ranks_per_node) for rows, _ in counts]
    senders = [
        tokens[: int(path.counts[group.rank()].sum())]
        for (tokens, _), path in zip(addressed, paths, strict=True)
    ]
    parts = list(zip(x.tensor_split(chunks), labels.tensor_split(chunks), strict=True))

    def dispatch(chunk: int) -> Transfer:
        rows = [_Spread.apply(tensor, senders[chunk]) for tensor in parts[chunk]]
        return Transfer(paths[chunk], traffic, *rows)

    # While one chunk is with the experts, the next is on its way there and the last on
    # its way back.
    incoming, returning = dispatch(0), []
    for chunk in range(chunks):
        arrived, arrived_labels = incoming.finish()
        if chunk + 1 < chunks:
            incoming = dispatch(chunk + 1)
        local = arrived_labels[:, k:].long() - first_expert
        local.masked_fill_((local < 0) | (local >= per_rank), per_rank)
        choices = int(counts[chunk, 1, :, group.rank()].sum())
        output = run(arrived, local, arrived_labels[:, :k], choices)
        returning.append(Transfer(paths[chunk].reversed(), traffic, output))
    sums = [
        _Collect.apply(transfer.finish()[0], tokens, len(part))
        for transfer, tokens, (part, _) in zip(returning, senders, parts, strict=True)
    ]
    return sums[0] if chunks == 1 else torch.cat(sums)
