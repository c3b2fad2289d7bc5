"""The layer in a distributed checkpoint, under the keys and shapes of Megatron's own layer."""

from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.dict_utils import nested_values

from moe_layers import MoE, MoEConfig
from moe_layers.checkpoint import stamp
from moe_layers.options import ConfigError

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
    for name, tensor in moe.state_dict(keep_vars=True).items():
        state[f"{prefix}moe.{name}"] = ShardedTensor.from_rank_offsets(
            prefix + _EXPERT_KEYS.get(name, name),
            tensor,
            *offsets,
            replica_id=(0, groups.tp.rank(), groups.dp_cp.rank()),
            prepend_axis_num=len(offsets),
        )
    return state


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
