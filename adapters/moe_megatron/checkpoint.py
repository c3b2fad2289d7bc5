"""The layer in a distributed checkpoint, under the keys and shapes of Megatron's own layer."""

import functools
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


def sharded_state(
    moe: MoE, groups: Any, prefix: str, offsets: tuple[Any, ...], metadata: Any
) -> dict[str, Any]:
    if (metadata or {}).get("singleton_local_shards"):
        raise ConfigError("singleton_local_shards is not supported: the experts are saved stacked")
    state = {}
    # Megatron puts the shards together, so the stamp describes the whole.
    for name, tensor in (
        moe.state_dict(keep_vars=True) | {stamp.KEY: stamp.encode(moe.config)}
    ).items():
        if name in _EXPERT_KEYS:
            build = functools.partial(_expert_pieces, moe.experts.shard, name, offsets)
            replica = (0, 0, groups.expt_dp.rank())
            entry = ShardedTensorFactory(prefix + _EXPERT_KEYS[name], tensor, build, _join, replica)
        else:
            entry = ShardedTensor.from_rank_offsets(
                prefix + name,
                tensor,
                *offsets,
                replica_id=(0, groups.tp.rank(), groups.dp_cp.rank()),
                prepend_axis_num=len(offsets),
            )
        state[f"{prefix}moe.{name}"] = entry
    return state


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


def check_stamps(model_state: dict[str, Any], config: MoEConfig, folder: Path) -> None:
    """Refuse a mismatch by the option's name, before Megatron trips over a tensor's shape."""
    saved = dist_checkpointing.load_tensors_metadata(str(folder))
    wanted = {shard.key for shard in nested_values(model_state) if shard.key.endswith(stamp.KEY)}
    stamps = {key: shard for key, shard in saved.items() if key.endswith(stamp.KEY)}
    if missing := wanted - stamps.keys():
        raise ConfigError(
            f"{folder} has no {min(missing)}: "
            "use the --spec and the --moe-layer-freq that it was trained with"
        )
    loaded = dist_checkpointing.load(stamps, str(folder), validate_access_integrity=False)
    for key in stamps:
        for one in loaded[key].reshape(-1, loaded[key].shape[-1]):
            stamp.check(one, config, key.removesuffix("." + stamp.KEY))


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
