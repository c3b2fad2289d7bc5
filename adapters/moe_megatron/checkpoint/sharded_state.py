"""The layer in a distributed checkpoint, under the keys and shapes of Megatron's own layer."""

import functools
from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensorFactory
from torch import Tensor

from moe_layers import MoE, stamp
from moe_layers.convert.formats.megatron import EXPERT_KEYS, OTHER_KEYS, SHARED_KEYS
from moe_layers.options import ConfigError
from moe_layers.parallel.shard import Index, ParameterShard, shards_in

LAYOUT_KEY = "layout_of_layer_"
INDEXER_KEY = ".indexer."  # after that and the layer's number
FOR_STOCK_LAYER = "for_megatrons_own_layer."  # in the names of what is saved and never loaded


def sharded_state(
    moe: MoE, groups: Any, prefix: str, offsets: tuple[Any, ...], metadata: Any
) -> dict[str, Any]:
    """Describe a layer to Megatron's distributed checkpointing.

    Args:
        moe: The layer.
        groups: Megatron's `ProcessGroupCollection`.
        prefix: Of the layer's keys.
        offsets: Megatron's `sharded_offsets`: the layer's place among stacked layers.
        metadata: Megatron's options for the checkpoint, or None.

    Returns:
        Sharded tensors, factories and objects by state-dict name.
    """
    if (metadata or {}).get("singleton_local_shards"):
        raise ConfigError("singleton_local_shards is not supported: the experts are saved stacked")
    state, everywhere = {}, (0, groups.tp.rank(), groups.dp_cp.rank())
    shards: dict[Any, ParameterShard] = shards_in(moe)
    # Megatron puts the shards together, so the stamp describes the whole.
    for name, tensor in (
        moe.state_dict(keep_vars=True) | {stamp.KEY: stamp.encode(moe.config)}
    ).items():
        if name in EXPERT_KEYS:
            build = functools.partial(_expert_pieces, shards[tensor], offsets)
            replica = (0, 0, groups.expt_dp.rank())
            entry = ShardedTensorFactory(prefix + EXPERT_KEYS[name], tensor, build, _join, replica)
        elif name in SHARED_KEYS:
            build = functools.partial(_shared_expert, offsets)
            key = prefix + SHARED_KEYS[name]
            entry = ShardedTensorFactory(key, tensor, build, torch.stack, everywhere)
        else:
            entry = _whole(offsets, prefix + OTHER_KEYS.get(name, name), tensor, everywhere)
        state[f"{prefix}moe.{name}"] = entry
    return state | _extra_states(moe, groups, prefix, offsets, everywhere)


def _extra_states(
    moe: MoE, groups: Any, prefix: str, offsets: tuple[Any, ...], everywhere: Any
) -> dict[str, Any]:
    """Empty ones. Megatron's own layer does not load without one for each linear layer."""
    corner, shape = (tuple(offset[at] for offset in offsets) for at in (1, 2))
    replica = (0, groups.expt_tp.rank(), groups.expt_dp.rank())
    state = {}
    for linear in ("linear_fc1", "linear_fc2"):
        for expert in moe.experts.shard.experts:
            state[f"{prefix}{FOR_STOCK_LAYER}{expert}.{linear}"] = ShardedObject(
                f"{prefix}experts.experts.{linear}._extra_state",
                None, (*shape, moe.config.num_experts), (*corner, expert), replica,
            )  # fmt: skip
    whole = ["shared_experts.linear_fc1", "shared_experts.linear_fc2"] if moe.shared else []
    if moe.latent is not None:
        whole += ["fc1_latent_proj", "fc2_latent_proj", *(["fc2_norm"] if moe.latent.norm else [])]
    for module in whole:
        state[f"{prefix}{FOR_STOCK_LAYER}{module}"] = ShardedObject(
            f"{prefix}{module}._extra_state", None, shape or (1,), corner or (0,), everywhere
        )
    return state


def _whole(offsets: tuple[Any, ...], key: str, tensor: Tensor, replica: Any) -> Any:
    return ShardedTensor.from_rank_offsets(
        key, tensor, *offsets, replica_id=replica, prepend_axis_num=len(offsets)
    )


def _shared_expert(
    offsets: tuple[Any, ...], key: str, tensor: Tensor, replica: Any, _: Any
) -> list[Any]:
    return [_whole(offsets, key, tensor.detach()[0], replica)]


def _expert_pieces(
    shard: ParameterShard,
    offsets: tuple[Any, ...],
    key: str,
    tensor: Tensor,
    replica: Any,
    _: Any,
) -> list[list[Any]]:
    """One piece per expert and half, so that each is contiguous. Optimizer state comes here too."""
    whole, first_axis = shard.whole_shape, len(offsets)

    def piece(expert: int, here: Index, there: Index) -> Any:
        cut, dim = there[-1], len(there) - 1
        size = cut.stop - cut.start
        return ShardedTensor.from_rank_offsets(
            key,
            tensor.detach()[expert - shard.experts.start][here[1:]],
            *offsets,
            (first_axis, expert, whole[0]),
            (first_axis + dim, cut.start // size, whole[dim] // size),
            replica_id=replica,
            prepend_axis_num=first_axis + 1,
        )

    return [[piece(expert, *indices) for indices in shard.pieces()] for expert in shard.experts]


def _join(pieces: list[list[Tensor]]) -> Tensor:
    return torch.stack([torch.cat(halves) for halves in pieces])
