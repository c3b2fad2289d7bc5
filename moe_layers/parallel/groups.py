"""Which ranks share what."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from moe_layers.options import ConfigError
from moe_layers.parallel.sizes import check_layout

Group = Any  # a ProcessGroup; None is this rank alone, and never the default group


def size_of(group: Group) -> int:
    """Its number of ranks."""
    return 1 if group is None else int(group.size())


def rank_in(group: Group) -> int:
    """This rank's number within it."""
    return 0 if group is None else int(group.rank())


@dataclass(frozen=True, kw_only=True, eq=False)
class Groups:
    """This rank's process groups. Make them with `Groups.create`; adapters pass their host's."""

    world: Group = None  # every rank that runs the layer
    data: Group = None  # ranks with different tokens, over which a loss is averaged
    expert: Group = None  # ranks that share out the experts
    tensor: Group = None  # ranks that share out each expert's hidden units
    replica: Group = None  # ranks that hold the same shard of the same experts

    # For hosts whose tensor ranks hold different tokens (sequence parallelism):
    expert_and_tensor: Group = None  # those two groups as one, tensor ranks being neighbours
    sequence: Group = None  # ranks whose tokens form one batch for the router's losses
    # Whether the host itself turns an expert's gradient, a sum over many ranks, into a mean.
    host_averages_experts: bool = False

    @staticmethod
    def create(expert: int = 1, tensor: int = 1) -> "Groups":
        """Split the default process group. Every rank must call this, with the same sizes.

        Tensor ranks are neighbours, and must be given the same tokens. Next come the ranks that
        share out the experts. The rest are replicas.

        Args:
            expert: Over how many ranks the experts are split (expert parallelism).
            tensor: Over how many ranks each expert's hidden units are split (tensor parallelism).

        Returns:
            This rank's groups. Without `torch.distributed`, those of one process.
        """
        if not dist.is_initialized():
            if (expert, tensor) != (1, 1):
                raise ConfigError(
                    f"expert={expert!r}, tensor={tensor!r} needs several ranks: start them with "
                    "torchrun, and call torch.distributed.init_process_group first"
                )
            return Groups()
        ranks = dist.get_world_size()
        check_layout(expert, tensor, ranks)

        def split(size: int, stride: int) -> Group:
            """Never the default group: DDP's reductions there could interleave with ours."""
            firsts = [first for first in range(ranks) if first // stride % size == 0]
            members = [list(range(first, first + size * stride, stride)) for first in firsts]
            return dist.new_subgroups_by_enumeration(members)[0]

        return Groups(
            world=dist.group.WORLD,
            data=split(ranks // tensor, tensor),
            expert=split(expert, tensor),
            tensor=split(tensor, 1),
            replica=split(ranks // (expert * tensor), expert * tensor),
        )

    @property
    def data_rank(self) -> int:
        """Which share of a batch this rank takes."""
        return rank_in(self.data)

    @property
    def data_size(self) -> int:
        """Into how many shares a batch is cut."""
        return size_of(self.data)

    @property
    def splits_experts(self) -> bool:
        """Whether ranks hold different shards of the experts."""
        return size_of(self.expert) * size_of(self.tensor) > 1

    @property
    def shares_tokens(self) -> bool:
        """Whether the tensor ranks are given the same tokens."""
        return size_of(self.tensor) > 1 and self.expert_and_tensor is None

    @property
    def expert_gradient_scale(self) -> float:
        """An expert sees the tokens of all expert ranks, and their losses are to be averaged."""
        return 1.0 if self.host_averages_experts else 1 / size_of(self.expert)

    def __deepcopy__(self, memo: Any) -> "Groups":
        return self  # a copy of a model runs on the same ranks
