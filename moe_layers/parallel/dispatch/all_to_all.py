"""Our dispatcher: an all-to-all to the ranks that hold a token's experts, and one back.

T tokens of width D, k choices each, W ranks. A token goes once to each rank that holds a shard of
any of its experts. That rank sums those experts' outputs, so one row comes back from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_layers.config import MoEConfig
from moe_layers.kernels.plans.experts import count_per_expert, sort_choices
from moe_layers.options import ConfigError
from moe_layers.parallel.dispatch.protocol import Chunk, Received
from moe_layers.parallel.dispatch.traffic import Traffic
from moe_layers.parallel.dispatch.transfer import Path, Transfer
from moe_layers.parallel.groups import Group, Groups, size_of


def exchange_group(groups: Groups) -> Group:
    """The ranks between which tokens move."""
    return groups.expert if groups.expert_and_tensor is None else groups.expert_and_tensor


class AllToAll:
    """The default dispatcher for split experts, on `torch.distributed.all_to_all_single`.

    Args:
        config: The layer's. Its `exchange` gives the chunks, and the nodes of a two-level exchange.
        groups: The layer's. They may be of one rank, but must be real process groups.
    """

    def __init__(self, config: MoEConfig, groups: Groups) -> None:
        self.config, self.groups = config, groups
        if exchange_group(groups) is None:
            raise ConfigError("an all-to-all needs process groups: pass Groups.create(...)")
        ranks, per_node = size_of(exchange_group(groups)), config.exchange.ranks_per_node
        if per_node and per_node < ranks and ranks % per_node:
            raise ConfigError(
                f"exchange.ranks_per_node={per_node} is not allowed: "
                f"use a divisor of the {ranks} ranks that exchange tokens"
            )

    def prepare(
        self, x: Tensor, experts: Tensor, scores: Tensor, traffic: Traffic
    ) -> Sequence[Chunk]:
        """Gather all ranks' counts, for which the host waits.

        `x`, `experts`, `scores`, `traffic` and the result are as for `Dispatcher.prepare`.
        """
        group, holders = exchange_group(self.groups), size_of(self.groups.expert)
        per_rank, copies = self.config.num_experts // holders, size_of(group) // holders
        first, chunks = group.rank() // copies * per_rank, self.config.exchange.chunks
        addressed = [
            _address(part, per_rank, holders, copies) for part in experts.tensor_split(chunks)
        ]
        # Floats hold experts' numbers exactly, so they travel in one message with the scores.
        labels = torch.cat([scores, experts.to(scores.dtype)], dim=1)
        with traffic.timing():
            counts, needs_grad = _share_counts(
                [counts for _, counts in addressed], x.requires_grad or labels.requires_grad, group
            )
        if needs_grad:  # then every rank must take part in backward, or the others would wait
            labels.requires_grad_()
        parts = zip(
            x.tensor_split(chunks), labels.tensor_split(chunks), addressed, counts, strict=True
        )
        return [
            _Chunk(
                part, own_labels, tokens[: int(rows[group.rank()].sum())],
                Path(group, rows, self.config.exchange.ranks_per_node), traffic,
                first_expert=first, choices_here=int(choices[:, group.rank()].sum()),
            )
            for part, own_labels, (tokens, _), (rows, choices) in parts
        ]  # fmt: skip


@dataclass
class _Chunk:
    x: Tensor
    labels: Tensor  # [T, 2k]: the scores, then the experts
    senders: Tensor  # the token of each row that leaves, in order of destination
    path: Path
    traffic: Traffic
    first_expert: int
    choices_here: int

    def start_dispatch(self) -> None:
        rows = [_Permute.apply(tensor, self.senders) for tensor in (self.x, self.labels)]
        self._transfer = Transfer(self.path, self.traffic, *rows)

    def finish_dispatch(self) -> Received:
        x, labels = self._transfer.finish()
        scores, experts = labels.chunk(2, dim=1)
        return Received(x, experts.long() - self.first_expert, scores, self.choices_here)

    def start_combine(self, output: Tensor) -> None:
        self._transfer = Transfer(self.path.reversed(), self.traffic, output)

    def finish_combine(self) -> Tensor:
        sums: Tensor = _Unpermute.apply(self._transfer.finish()[0], self.senders, len(self.x))
        return sums


def _sum_by_token(rows: Tensor, tokens: Tensor, count: int) -> Tensor:
    """`index_add`, but without atomics, so that it is deterministic."""
    if len(rows) == 0:
        return rows.new_zeros(count, rows.shape[1])
    sorted_tokens, order = tokens.sort(stable=True)
    starts = torch.searchsorted(sorted_tokens, torch.arange(count, device=rows.device).int())
    return F.embedding_bag(order, rows.contiguous(), starts, mode="sum")


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.count = len(x)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_by_token(grad, ctx.saved_tensors[0], ctx.count), None


class _Unpermute(torch.autograd.Function):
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
    order, offsets, _ = sort_choices(ranks.flatten(1), holders * copies)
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
