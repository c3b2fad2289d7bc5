"""A rank's raw gradients with their places in the whole model, for `moe-layers verify`."""

import copy
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import apply_factories

from moe_layers.monitoring.gradient_dump import Piece


def _gather_scattered(model: Any) -> None:
    """For the distributed optimizer, each rank has reduced only its slice of every bucket."""
    for buffer in (*model.buffers, *model.expert_parallel_buffers):
        group = buffer.data_parallel_group
        for bucket in buffer.buckets:
            own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
            dist.all_gather_into_tensor(bucket.grad_data, own, group)


def gradient_pieces(model: Any, scale: float) -> list[Piece]:
    """This rank's gradients, placed by the model's own description for checkpoints.

    Args:
        model: The model in Megatron's `DistributedDataParallel`, after a backward pass.
        scale: The factor that undoes the loss scale.
    """
    if model.ddp_config.use_distributed_optimizer:
        _gather_scattered(model)
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    described = {}
    for name, entry in model.module.sharded_state_dict(metadata=metadata).items():
        if hasattr(entry.data, "main_grad"):
            described[name] = entry = copy.copy(entry)
            entry.data = entry.data.main_grad.to(entry.data.dtype) * scale
    apply_factories(described)
    pieces = []
    for shard in nested_values(described):
        shape = (1,) * shard.prepend_axis_num + shard.local_shape
        place = tuple(
            slice(at, at + size) for at, size in zip(shard.global_offset, shape, strict=True)
        )
        pieces.append(
            Piece(shard.key, shard.global_shape, place, shard.data.float().reshape(shape))
        )
    return pieces
