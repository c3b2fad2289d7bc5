"""Which ranks share what."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from moe_layers.options import ConfigError
from moe_layers.parallel.sizes import check_layout, zigzag

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Group = Any  # a ProcessGroup; None is this rank alone, and never the default group


def size_of(group: Group) -> int:
    """Its number of ranks."""
    return 1 if group is None else int(group.size())


def rank_in(group: Group) -> int:
    """This rank's number within it."""
    return 0 if group is None else int(group.rank())


def ranks_of(group: Group) -> list[int]:
    """Its members' numbers in the default group."""
    return [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)


def is_dtensor(value: Any) -> bool:
    """Without importing DTensor, which takes a second."""
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


@dataclass(frozen=True, kw_only=True, eq=False)
class Groups:
    """This rank's process groups. `create` and `from_mesh` make them; adapters pass a host's."""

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
    # Those of the `data` ranks that share out the tokens of the same sequences.
    context: Group = None
    _share: int | None = None  # `data_rank`, where that is not the rank in `data`

    @staticmethod
    def create(expert: int = 1, tensor: int = 1, context: int = 1) -> "Groups":
        """Split the default process group. Every rank must call this, with the same sizes.

        Tensor ranks are neighbours, and must be given the same tokens. Next come the ranks that
        share out the experts. The rest are replicas.

        Args:
            expert: Over how many ranks the experts are split (expert parallelism).
            tensor: Over how many ranks each expert's hidden units are split (tensor parallelism).
            context: Over how many ranks each sequence is split (context parallelism). These are
                neighbours among the ranks with different tokens, and may share out experts too.

        Returns:
            This rank's groups. Without `torch.distributed`, those of one process.
        """
        if not dist.is_initialized():
            if (expert, tensor, context) != (1, 1, 1):
                sizes = f"expert={expert!r}, tensor={tensor!r}" + f", context={context!r}" * (
                    context != 1
                )
                raise ConfigError(
                    f"{sizes} needs several ranks: start them with "
                    "torchrun, and call torch.distributed.init_process_group first"
                )
            return Groups()
        ranks = dist.get_world_size()
        check_layout(expert, tensor, ranks)
        if type(context) is not int or context < 1 or ranks // tensor % context:
            raise ConfigError(
                f"context={context!r} is not allowed: use a divisor of the {ranks // tensor} ranks "
                "that have different tokens"
            )
        grid = torch.arange(ranks, device="cpu").view(1, -1, expert, tensor)
        return Groups._of_grid(grid, grid.view(-1, context, tensor).mT.flatten(0, 1))

    @staticmethod
    def from_mesh(
        mesh: "DeviceMesh",
        expert: str | None = "ep",
        tensor: str | None = None,
        context: str | None = None,
    ) -> "Groups":
        """Take the groups from a `DeviceMesh`. Every rank must call this.

        Its other dimensions are replicas, and all but `tensor` hold different tokens. Leave a
        pipeline's dimension out: `mesh["dp", "ep"]`.

        Args:
            mesh: A mesh with `mesh_dim_names`, whose ranks rise along each dimension.
            expert: The dimension over which the experts are split, or None.
            tensor: The dimension over which each expert's hidden units are split, or None.
            context: The dimension over which each sequence is split, or None. It may be `expert`.

        Returns:
            This rank's groups.
        """
        names = getattr(mesh, "mesh_dim_names", None)
        if not names:
            raise ConfigError(f"mesh={mesh!r} is not allowed: use a DeviceMesh with mesh_dim_names")
        for argument, name in (("expert", expert), ("context", context), ("tensor", tensor)):
            if name is not None and (
                name not in names or (name == tensor and argument != "tensor")
            ):
                raise ConfigError(
                    f"{argument}={name!r} is not allowed: use None, or a dimension of its own "
                    f"among the mesh's {names}"
                )
        if any((mesh.mesh.diff(dim=dim) < 0).any() for dim in range(mesh.ndim)):
            raise ConfigError(f"{mesh} is not allowed: its ranks must rise along each dimension")
        named = [names.index(name) for name in (expert, tensor) if name is not None]
        own = mesh.mesh.permute(*[dim for dim in range(mesh.ndim) if dim not in named], *named)
        sizes = [1 if name is None else mesh.size(names.index(name)) for name in (expert, tensor)]
        lines = (
            mesh.mesh[..., None] if context is None else mesh.mesh.movedim(names.index(context), -1)
        )
        grids: list[Any] = [
            (own.reshape(-1, *sizes).tolist(), lines.reshape(-1, lines.shape[-1]).tolist())
        ]
        if mesh.size() < dist.get_world_size():  # all ranks make all groups, of other stages too
            mine, grids = grids[0], [None] * dist.get_world_size()
            dist.all_gather_object(grids, mine)
        grid, lines = (
            torch.tensor(one, device="cpu").unique(dim=0) for one in zip(*grids, strict=True)
        )
        return Groups._of_grid(grid, lines.flatten(0, 1))

    @staticmethod
    def _of_grid(grid: torch.Tensor, contexts: torch.Tensor) -> "Groups":
        """`grid` holds all ranks, as [pipeline stage, replica, expert, tensor], and `contexts` too,
        with a row for each context group.
        """

        def along(*dims: int) -> Group:
            """Never the default group: DDP's reductions there could interleave with ours."""
            size = math.prod(grid.shape[dim] for dim in dims)
            members = grid.movedim(dims, tuple(range(-len(dims), 0))).reshape(-1, size)
            return dist.new_subgroups_by_enumeration(members.sort().values.tolist())[0]

        groups = Groups(
            world=dist.group.WORLD if len(grid) == 1 else along(1, 2, 3),
            data=along(1, 2),
            expert=along(2),
            tensor=along(3),
            replica=along(1),
        )
        if contexts.shape[1] == 1:
            return groups
        context, data = (
            dist.new_subgroups_by_enumeration(contexts.tolist())[0],
            ranks_of(groups.data),
        )
        leaders = sorted(int(first) for first in contexts[:, 0] if first in data)
        return replace(groups, context=context, _share=leaders.index(ranks_of(context)[0]))

    @property
    def data_rank(self) -> int:
        """Which share of a batch's sequences this rank takes."""
        return rank_in(self.data) // size_of(self.context) if self._share is None else self._share

    @property
    def data_size(self) -> int:
        """Into how many shares a batch's sequences are cut."""
        return max(size_of(self.data) // size_of(self.context), 1)

    def context_share(self, whole: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """This rank's tokens of `whole` sequences, which run along `dim`.

        They are an early and a late chunk, so all ranks have equal work under a causal mask.
        """
        if (size := size_of(self.context)) == 1:
            return whole
        spans = zigzag([0, whole.shape[dim]], rank_in(self.context), size)
        return torch.cat([whole.narrow(dim, start, end - start) for start, end in spans], dim)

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
