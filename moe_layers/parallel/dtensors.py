"""Shards as DTensors, and the part of a whole tensor that a rank holds either way.

Importing DTensor takes a second, so only the functions that are given one, or make one, do that.
"""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from moe_layers.parallel.groups import Groups, is_dtensor, rank_in, ranks_of
from moe_layers.parallel.shard import Index, ParameterShard

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def local_of(tensor: Any) -> Tensor:
    """This rank's elements of a DTensor, in the same memory. Any other tensor is its own."""
    local: Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor
    return local


def device_of(parameter: Any) -> torch.device:
    """The device of a parameter's collectives, even if FSDP has offloaded it."""
    sharded = is_dtensor(parameter)
    return torch.device(parameter.device_mesh.device_type if sharded else parameter.device)


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass without a backward, FSDP's root shows gathered stand-ins for weights."""
    for module in model.modules():
        if hasattr(type(module), "set_reshard_after_backward"):
            module.reshard()  # type: ignore[operator]


@functools.cache
def expert_mesh(groups: Groups, device_type: str) -> "DeviceMesh":
    """The mesh (replica, expert) through this rank. No new process group is made."""
    from torch.distributed.device_mesh import DeviceMesh

    replicas, experts = ranks_of(groups.replica), ranks_of(groups.expert)
    own = experts[rank_in(groups.expert)]
    ranks = [[replica + expert - own for expert in experts] for replica in replicas]
    return DeviceMesh.from_group(
        [groups.replica, groups.expert], device_type, ranks, mesh_dim_names=("replica", "expert")
    )


def fits_dtensor(tensor: Tensor, shard: ParameterShard) -> bool:
    """Whether `tensor` is one block of the whole, cut out by the expert ranks alone."""
    plain = not is_dtensor(tensor) and tensor.shape == shard.shape
    return plain and shard.has_place and shard.tensor_size == 1


def as_dtensor(tensor: Tensor, shard: ParameterShard, device_type: str) -> Tensor:
    """The whole tensor, whose part on this rank is the memory of `tensor`. See `fits_dtensor`."""
    from torch.distributed.tensor import DTensor, Shard

    mesh = expert_mesh(shard.groups, device_type)["expert"]
    return DTensor.from_local(tensor.detach(), mesh, [Shard(0)])


class Part(NamedTuple):
    """What a rank holds of a whole tensor.

    Attributes:
        local: Its elements, in the tensor's own memory.
        whole_shape: The whole tensor's.
        pieces: Pairs such that `local[here] == whole[there]`. None is empty.
        is_first: Whether this rank is the first of those that hold these very elements.
    """

    local: Tensor
    whole_shape: tuple[int, ...]
    pieces: list[tuple[Index, Index]]
    is_first: bool


def part_of(tensor: Any, shard: ParameterShard | None = None) -> Part:
    """Locate a parameter, or a tensor that is laid out like one, with or without FSDP.

    Args:
        tensor: A plain tensor or a DTensor.
        shard: The parameter's, if it is an expert's.

    Returns:
        This rank's part.
    """
    shard = shard if shard and shard.is_split else None
    if not is_dtensor(tensor):
        if shard is None:
            leads = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
            return Part(tensor.detach(), (*tensor.shape,), [((), ())], leads)
        leads = rank_in(shard.groups.replica) == 0
        return Part(tensor.detach(), shard.whole_shape, shard.pieces(), leads)

    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    sizes, starts = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    box = [range(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    leads = not any(
        at for at, how in zip(mesh.get_coordinate(), placements, strict=True) if how.is_replicate()
    )
    if shard is None or tensor.shape == shard.whole_shape:
        whole_shape, outer = (*tensor.shape,), [(Index(), Index())]
        if mesh.size() < torch.distributed.get_world_size():  # other meshes hold copies
            leads = leads and 0 in mesh.mesh
    else:  # FSDP has cut up this rank's shard
        whole_shape, outer = shard.whole_shape, shard.pieces()
    pieces = [piece for pair in outer if (piece := _within(box, *pair))]
    return Part(local_of(tensor), whole_shape, pieces, leads)


def _within(box: list[range], here: Index, there: Index) -> tuple[Index, Index] | None:
    """The piece `(here, there)` of a tensor, for a rank that holds only `box` of that tensor."""
    local, whole, rest = [], [], (slice(None),) * len(box)
    for held, cut, place in zip(box, here + rest, there + rest, strict=False):
        first, shift = cut.start or 0, (place.start or 0) - (cut.start or 0)
        start, stop = max(held.start, first), min(held.stop, cut.stop or held.stop)
        if start >= stop:
            return None
        local.append(slice(start - held.start, stop - held.start))
        whole.append(slice(start + shift, stop + shift))
    return tuple(local), tuple(whole)
