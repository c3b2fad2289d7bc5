"""Put the ranks' shards of a tensor back together."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layers.experts.module import Experts
from moe_layers.parallel.groups import Groups, rank_in, size_of
from moe_layers.parallel.shard import Shard


def expert_shards(model: nn.Module) -> dict[str, tuple[Shard, str]]:
    """By their names in `model`, the split parameters: the shard, and the name within it."""
    return {
        f"{prefix}.{name}".lstrip("."): (module.shard, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Experts) and module.groups.splits_experts
        for name, _ in module.named_parameters()
    }


def layout_of(model: nn.Module) -> dict[str, int]:
    groups = [module.groups for module in model.modules() if isinstance(module, Experts)]
    return {
        "ranks": dist.get_world_size() if dist.is_initialized() else 1,
        "expert": max((size_of(one.expert) for one in groups), default=1),
        "tensor": max((size_of(one.tensor) for one in groups), default=1),
    }


def gather(
    local: Tensor,
    shard: Shard,
    name: str,
    groups: Groups,
    allocate: Callable[[Sequence[int]], Tensor],
) -> Tensor | None:
    """The whole tensor on rank 0, which holds one other rank's shard at a time; None elsewhere.

    `groups` come from `Groups.create`, whose first ranks hold the first replica.
    """
    if rank_in(groups.world):
        if rank_in(groups.replica) == 0:
            dist.send(local.detach().contiguous(), group=groups.world, group_dst=0)
        return None
    whole = allocate(shard.whole_shape(name))
    places = product(range(shard.expert_size), range(shard.tensor_size))
    for source, (expert_rank, tensor_rank) in enumerate(places):
        theirs, part = (
            replace(shard, expert_rank=expert_rank, tensor_rank=tensor_rank),
            local.detach(),
        )
        if source:
            part = torch.empty(theirs.shape(name), dtype=local.dtype, device=local.device)
            dist.recv(part, group=groups.world, group_src=source)
        for here, there in theirs.pieces(name):
            whole[there] = part[here]
    return whole
