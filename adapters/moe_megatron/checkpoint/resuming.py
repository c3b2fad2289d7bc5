"""Checks around Megatron's own save and load, in any script that imports our spec.

A layer is not told whether it is being saved or loaded, nor from where. Only here can a checkpoint
be checked against the model, or found to be that of Megatron's own layer.
"""

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedObject,
)

from moe_layers import stamp
from moe_layers.checkpoint.collectives import on_every_rank
from moe_layers.checkpoint.files import distcp
from moe_layers.checkpoint.weights import Weights
from moe_layers.convert.finding import explaining_damage
from moe_layers.convert.formats import megatron
from moe_layers.options import ConfigError
from moe_megatron.checkpoint import attention, integrity, transformer_engine
from moe_megatron.checkpoint.sharded_state import FOR_STOCK_LAYER, LAYOUT_KEY
from moe_megatron.compat import hooks, writers

# By default the distributed optimizer saves its flat buckets, in which our weights lie in another
# order than Megatron's own. Under a name of their own, the one is never loaded as the other.
_BUCKETS, _OUR_BUCKETS = "optimizer.distributed.dp_group_idx", "optimizer.moe_layers.dp_group_idx"
_ROUTER, _MTP = "mlp.router.weight", "mtp.layers."
_EXTRAS = r"mlp\.(router\.\w*bias|shared_experts\..*weight)$"
_MASTER = r"optimizer\.state\.(fp32_)?param\."
_RESHARDABLE = (
    "resume it as it was with --dist-ckpt-optim-fully-reshardable and save again, "
    "or add --no-load-optim"
)
# What the stock script's checkpoints carry on from the one that it loaded.
_loaded_origin: dict[str, Any] = {}


def _shards(state: Any) -> list[Any]:
    return [leaf for leaf in nested_values([state]) if isinstance(leaf, ShardedBase)]


def _models(state: dict[str, Any]) -> list[dict[str, Any]]:
    """There are several with virtual pipeline stages."""
    return [part for name, part in state.items() if str(name).rstrip("0123456789") == "model"]


def _keys_with(text: str, state: dict[str, Any]) -> set[str]:
    """Of all ranks."""
    own = {shard.key for shard in _shards(_models(state)) if text in shard.key}
    return set().union(*on_every_rank(lambda: own))


def _rename_buckets(state: dict[str, Any]) -> None:
    for shard in _shards(state.get("optimizer")):
        shard.key = shard.key.replace(_BUCKETS, _OUR_BUCKETS)


def _has_buckets(state: dict[str, Any]) -> bool:
    return any(".dp_group_idx" in shard.key for shard in _shards(state.get("optimizer")))


def _save(
    stock: Callable[..., Any],
    sharded_state_dict: dict[str, Any],
    checkpoint_dir: Any,
    *rest: Any,
    **options: Any,
) -> Any:
    if _keys_with(stamp.KEY, sharded_state_dict):
        _rename_buckets(sharded_state_dict)
    if _loaded_origin and "args" in sharded_state_dict:  # ours has its own settings
        sharded_state_dict = sharded_state_dict | {"settings": dict(_loaded_origin)}
    return integrity.save_with_checksums(
        lambda: stock(sharded_state_dict, checkpoint_dir, *rest, **options), Path(checkpoint_dir)
    )


def open_checkpoint(folder: Path) -> Weights:
    """The lazily read weights in `folder`. If it is damaged, the error names an intact one."""
    with explaining_damage(format := megatron.MegatronFormat(), folder):
        return format.read(folder)


def _check_model(
    request: dict[str, Any], saved: Weights, keys: set[str], folder: Path, lenient: bool
) -> None:
    """Refuse another model by the option's name, before Megatron fails on a shape or skips keys."""
    routers, layouts = (_keys_with(text, request) for text in (_ROUTER, LAYOUT_KEY))
    # As in Megatron, a model may leave multi-token prediction behind, or leniently start it anew.
    predicts = [
        any(key.startswith(_MTP) for key in some) for some in (_keys_with(_MTP, request), keys)
    ]
    if predicts == [True, False] and not lenient:
        raise ConfigError(
            f"{folder} has no multi-token prediction: leave --mtp-num-layers out, or start that "
            "block anew with --dist-ckpt-strictness log_all and --no-load-optim"
        )
    if not all(predicts):
        routers, layouts, keys = (
            {key for key in some if not key.startswith(_MTP)} for some in (routers, layouts, keys)
        )
    routed = {key for key in keys if key.endswith(_ROUTER) and "optimizer." not in key}
    if differing := routers ^ routed:
        raise ConfigError(
            f"only one of this model and {folder} has {min(differing)}: use the "
            "--moe-layer-freq that it was trained with, or see `moe-layers upcycle`"
        )
    extras = {key for key in keys if re.search(_EXTRAS, key) and "optimizer." not in key}
    asked = _keys_with(".mlp.", request)
    if (over := extras - asked) and not lenient:
        raise ConfigError(f"{folder} has {min(over)}, and this model has not: use its flags")
    attention.check_sparse_layers(layouts, keys, folder, lenient, bool(request.get("optimizer")))
    for shard in _shards(_models(request)):
        key = shard.key
        if key == f"{megatron.LAYERS}mlp.{stamp.KEY}":  # stacked
            key = f"{megatron.LAYERS}{shard.global_offset[0]}.mlp.{stamp.KEY}"
        if key.endswith(stamp.KEY) and key in saved.tensors:
            config = stamp.config_of(shard.data)
            stamp.check(saved.tensors[key].read(), config, key.removesuffix(f".{stamp.KEY}"))


def _check_buckets(request: dict[str, Any], saved: Weights, keys: set[str], folder: Path) -> None:
    if not saved.layers:
        raise ConfigError(
            f"{folder} holds the optimizer's flat buckets of Megatron's own layer: {_RESHARDABLE}"
        )
    now = {
        "expert": parallel_state.get_expert_model_parallel_world_size(),
        "expert-tensor": parallel_state.get_expert_tensor_parallel_world_size(),
    }
    if any(saved.layout.get(name, size) != size for name, size in now.items()):
        raise ConfigError(
            f"{folder} holds the optimizer's flat buckets of another parallel layout: "
            f"{_RESHARDABLE}"
        )
    if any(_OUR_BUCKETS in key for key in keys):
        _rename_buckets(request)


def _keep_what_is_not_saved(request: dict[str, Any], keys: set[str]) -> None:
    """Extra states, which are empty, and the stamp, which Megatron's own layer does not have."""
    for model in _models(request):
        for name, entry in list(model.items()):
            if FOR_STOCK_LAYER in name:
                del model[name]
            elif (
                name.endswith((stamp.KEY, "_extra_state"))
                and isinstance(entry, ShardedBase)
                and getattr(entry, "unique_key", entry.key) not in keys
            ):
                model[name] = LocalNonpersistentObject(entry.data)
    # With split experts the stock script has a random state for each data-parallel rank.
    random = request.get("rng_state")
    if isinstance(random, ShardedObject) and random.unique_key not in keys:
        warnings.warn(
            "moe-layers: on this parallel layout the random state starts anew", stacklevel=1
        )
        request["rng_state"] = LocalNonpersistentObject(random.data)


def _load(
    stock: Callable[..., Any],
    sharded_state_dict: dict[str, Any],
    checkpoint_dir: Any,
    *rest: Any,
    **options: Any,
) -> Any:
    request, folder = sharded_state_dict, Path(checkpoint_dir)

    def load(request: dict[str, Any]) -> Any:
        return stock(request, checkpoint_dir, *rest, **options)

    if not (folder.is_dir() and _models(request) and dist.is_initialized()):
        return load(request)
    integrity.verify(folder)
    saved, contents = open_checkpoint(folder), distcp.read(folder)
    _loaded_origin.clear()
    _loaded_origin.update(megatron.origin_of(saved))
    keys = {*contents.tensors, *contents.objects}
    # With such a --dist-ckpt-strictness, a dense run may go on with sparse attention.
    lenient = any(
        word in str(options.get("strict")).lower() for word in ("log", "ignore", "return")
    )
    _check_model(request, saved, keys, folder, lenient)
    if _keys_with(stamp.KEY, request) and _has_buckets(request):
        _check_buckets(request, saved, keys, folder)
    transformer_engine.ask_for_saved_norms(_shards(request), keys, folder)
    _keep_what_is_not_saved(request, keys)
    for model in _models(request):
        attention.ask_for_saved_layouts(model, saved)
    if not request.get("optimizer") or _has_buckets(request):
        return load(request)
    return _load_and_regroup(load, request, keys)


def _with_another_optimizer(shards: list[Any], keys: set[str]) -> list[Any]:
    """Under Muon, version 0.1 gave the experts' matrices to Adam and their biases to Muon."""

    def saved_as(key: str, now: str, before: str) -> bool:
        return key not in keys and re.sub(rf"\.{now}\.", f".{before}.", key) in keys

    if not any(".momentum_buffer." in key and ".self_attention." in key for key in keys):
        return []
    return [
        shard
        for shard in shards
        if "experts." in shard.key
        and (
            saved_as(shard.key, "momentum_buffer", "exp_avg")
            if shard.key.endswith("weight")
            else saved_as(shard.key, "exp_avg(_sq)?", "momentum_buffer")
        )
    ]


def _ask_for_saved_master_weights(wanted: dict[int, Any], keys: set[str]) -> dict[int, Any]:
    """The distributed optimizer has another name for them, and a plain one in fp32 has none.

    Returns:
        Those of `wanted` that now ask for the model's own weight.
    """
    from_model = {}
    for number, shard in wanted.items():
        if shard.key not in keys and (found := re.match(_MASTER, shard.key)):
            weight = shard.key[found.end() :]
            names = (f"optimizer.state.{name}.{weight}" for name in ("param", "fp32_param"))
            shard.key = next((name for name in names if name in keys), weight)
            if shard.key == weight:
                from_model[number] = shard
    return from_model


def _load_and_regroup(
    load: Callable[[dict[str, Any]], Any], request: dict[str, Any], keys: set[str]
) -> Any:
    """The optimizer's tensors are found by key; their grouping follows this parallel layout."""
    optimizer = request.pop("optimizer")
    shards = _shards(optimizer)
    if anew := {id(shard) for shard in _with_another_optimizer(shards, keys)}:
        warnings.warn(
            "moe-layers: this checkpoint's experts were not trained with Muon. From now on they "
            "are, and their optimizer state starts anew",
            stacklevel=1,
        )
    wanted = {number: shard for number, shard in enumerate(shards) if id(shard) not in anew}
    from_model = _ask_for_saved_master_weights(wanted, keys)
    result = load(request | {"moments": {n: s for n, s in wanted.items() if n not in from_model}})
    state = result[0] if isinstance(result, tuple) else result
    moments = state.pop("moments", {})
    if any(on_every_rank(lambda: bool(from_model))):  # one load cannot ask for a key twice
        again = load({"moments": from_model})
        moments |= (again[0] if isinstance(again, tuple) else again).get("moments", {})
    numbers = {id(shard): number for number, shard in enumerate(shards)}

    def fill(leaf: Any) -> Any:
        if id(leaf) in anew:
            return leaf.data.zero_()
        if id(leaf) in numbers:
            return moments[numbers[id(leaf)]]
        return leaf.unwrap() if isinstance(leaf, LocalNonpersistentObject) else leaf

    # Muon counts no steps, so its part has none, or the one that an earlier resume left there.
    saved = sorted(
        _chained(state["optimizer"]),
        key=lambda part: float(transformer_engine.step_of(part.get("optimizer", part)) or 0),
    )
    state["optimizer"] = dict_list_map_outplace(fill, optimizer)
    for part in _chained(state["optimizer"]):
        for counted in saved:
            _copy_counters(counted, part)
    return result


def _chained(state: Any) -> list[dict[str, Any]]:
    """Split experts have an optimizer of their own, and so have Muon's matrices."""
    parts = state if isinstance(state, list) else state.values() if 0 in state else None
    return [state] if parts is None else [one for part in parts for one in _chained(part)]


def _copy_counters(saved: dict[str, Any], state: dict[str, Any]) -> None:
    """The loss scale, and Adam's step, wherever this kind of optimizer keeps it."""
    if "grad_scaler" in saved:
        state["grad_scaler"] = saved["grad_scaler"]
    transformer_engine.copy_step(saved.get("optimizer", saved), state.get("optimizer", state))


def install() -> None:
    """Route Megatron's `dist_checkpointing.save` and `load` through this module."""
    hooks.checkpoint_save(_save)
    hooks.checkpoint_load(_load)
    writers.writer_lifetime()
