"""The layer in a distributed checkpoint, under the keys and shapes of Megatron's own layer."""

import functools
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from torch import Tensor

from moe_layers import MoE, MoEConfig
from moe_layers.checkpoint import stamp
from moe_layers.options import ConfigError
from moe_layers.parallel.shard import Index, Shard

LAYOUT_KEY = "layout_of_layer_"
_EXPERT_KEYS = {
    "experts.w_in": "experts.experts.linear_fc1.weight",
    "experts.w_out": "experts.experts.linear_fc2.weight",
    "experts.in_proj.bias": "experts.experts.linear_fc1.bias",
    "experts.out_proj.bias": "experts.experts.linear_fc2.bias",
}
_SHARED_KEYS = {
    name.replace("experts.", "shared.expert."): key.replace("experts.experts.", "shared_experts.")
    for name, key in _EXPERT_KEYS.items()
}
_RENAMED = {
    "router.balancing.bias": "router.expert_bias",
    "shared.gate.weight": "shared_experts.gate_weight",
}


def sharded_state(
    moe: MoE, groups: Any, prefix: str, offsets: tuple[Any, ...], metadata: Any
) -> dict[str, Any]:
    if (metadata or {}).get("singleton_local_shards"):
        raise ConfigError("singleton_local_shards is not supported: the experts are saved stacked")
    state, everywhere = {}, (0, groups.tp.rank(), groups.dp_cp.rank())
    # Megatron puts the shards together, so the stamp describes the whole.
    for name, tensor in (
        moe.state_dict(keep_vars=True) | {stamp.KEY: stamp.encode(moe.config)}
    ).items():
        if name in _EXPERT_KEYS:
            build = functools.partial(_expert_pieces, moe.experts.shard, name, offsets)
            replica = (0, 0, groups.expt_dp.rank())
            entry = ShardedTensorFactory(prefix + _EXPERT_KEYS[name], tensor, build, _join, replica)
        elif name in _SHARED_KEYS:
            build = functools.partial(_lone_expert, offsets)
            key = prefix + _SHARED_KEYS[name]
            entry = ShardedTensorFactory(key, tensor, build, torch.stack, everywhere)
        else:
            entry = _whole(offsets, prefix + _RENAMED.get(name, name), tensor, everywhere)
        state[f"{prefix}moe.{name}"] = entry
    return state


def _whole(offsets: tuple[Any, ...], key: str, tensor: Tensor, replica: Any) -> Any:
    return ShardedTensor.from_rank_offsets(
        key, tensor, *offsets, replica_id=replica, prepend_axis_num=len(offsets)
    )


def _lone_expert(
    offsets: tuple[Any, ...], key: str, tensor: Tensor, replica: Any, _: Any
) -> list[Any]:
    return [_whole(offsets, key, tensor.detach()[0], replica)]


def _expert_pieces(
    shard: Shard,
    name: str,
    offsets: tuple[Any, ...],
    key: str,
    tensor: Tensor,
    replica: Any,
    _: Any,
) -> list[list[Any]]:
    """One piece per expert and half, so that each is contiguous. Optimizer state comes here too."""
    name = name.removeprefix("experts.")
    whole, first_axis = shard.whole_shape(name), len(offsets)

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

    return [[piece(expert, *indices) for indices in shard.pieces(name)] for expert in shard.experts]


def _join(pieces: list[list[Tensor]]) -> Tensor:
    return torch.stack([torch.cat(halves) for halves in pieces])


def check_stamps(configs: dict[int, MoEConfig], indices: set[int], folder: Path) -> None:
    """Refuse a mismatch by the option's name, before Megatron trips over a tensor's shape.

    `configs` are those of this rank's layers, by their index in the whole model; `indices` are
    all ranks'.
    """
    saved = saved_stamps(folder)
    if differing := indices ^ saved.keys():
        raise ConfigError(
            f"layer {min(differing)} is our MoE layer in only one of this model and {folder}: "
            "use the --spec and the --moe-layer-freq that it was trained with"
        )
    for index, config in configs.items():
        stamp.check(saved[index], config, f"decoder.layers.{index}.mlp")


def saved_stamps(folder: Path) -> dict[int, Tensor]:
    """By the layer's index. Layers that are all alike are saved stacked."""
    described = dist_checkpointing.load_tensors_metadata(str(folder))
    wanted = {key: shard for key, shard in described.items() if key.endswith(stamp.KEY)}
    loaded = dist_checkpointing.load(wanted, str(folder), validate_access_integrity=False)
    found = {}
    for key in wanted:
        if numbered := re.search(r"layers\.(\d+)\.", key):
            found[int(numbered[1])] = loaded[key]
        else:
            found |= dict(enumerate(loaded[key]))
    return found


def check_layouts(model_state: dict[str, Any], folder: Path) -> None:
    """Megatron ignores what a model does not ask for, so a forgotten flag would go unnoticed."""
    own = {shard.key for shard in nested_values(model_state) if LAYOUT_KEY in shard.key}
    of_ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, own)
    saved = {
        key for key in dist_checkpointing.load_tensors_metadata(str(folder)) if LAYOUT_KEY in key
    }
    if differing := saved ^ set().union(*of_ranks):
        raise ConfigError(
            f"only one of this model and {folder} has {min(differing)}: "
            "use the --sparse-attention and --sparse-attention-layers that it was trained with"
        )
