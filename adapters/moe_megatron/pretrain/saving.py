"""Megatron's distributed checkpoints, in its usual folders."""

import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase

from moe_megatron.checkpoint import check_layouts, check_stamps
from moe_megatron.layer import FusedMoELayer
from moe_megatron.pretrain.folders import folder_of, latest_step, mark_latest
from moe_megatron.translate import expert_counts


def _state(model: Any, optimizer: Any, loading: bool) -> dict[str, Any]:
    metadata = {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        # With these two, the optimizer's state has the same keys and shapes on every layout.
        "distrib_optim_sharding_type": "fully_reshardable",
        "chained_optim_avoid_prefix": True,
    }
    weights = model.module.sharded_state_dict(metadata=metadata)
    moments = optimizer.sharded_state_dict(
        {"model": weights}, is_loading=loading, metadata=metadata
    )
    return {"model": weights, "optimizer": moments}


def save(root: Path, step: int, model: Any, optimizer: Any, settings: dict[str, Any]) -> None:
    """A checkpoint counts only once it is whole."""
    folder = folder_of(root, step)
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)  # what an interrupted save left
        folder.mkdir(parents=True)
    dist.barrier()
    state = _state(model, optimizer, False) | {"iteration": step, "settings": settings}
    dist_checkpointing.save(state, str(folder))
    dist.barrier()
    if dist.get_rank() == 0:
        mark_latest(root, step)
    dist.barrier()


def resume(root: Path, model: Any, optimizer: Any, has_our_layer: bool) -> int:
    """Load the latest checkpoint, if there is one, and return its step."""
    step = latest_step(root)
    if step:
        folder, wanted = folder_of(root, step), _state(model, optimizer, True)
        layers = [module for module in model.modules() if isinstance(module, FusedMoELayer)]
        if has_our_layer:
            configs = {layer.layer_number - 1: layer.moe.config for layer in layers}
            check_stamps(configs, set(expert_counts(model.config)), folder)
        check_layouts(wanted["model"], folder)
        # The optimizer's tensors are found by key. How they are grouped depends on the layout, so
        # that comes from this run's own state.
        shards = [
            leaf for leaf in nested_values(wanted["optimizer"]) if isinstance(leaf, ShardedBase)
        ]
        numbers = {id(shard): number for number, shard in enumerate(shards)}
        request = {"model": wanted["model"], "moments": dict(enumerate(shards))}
        saved = dist_checkpointing.load(request, str(folder))
        model.module.load_state_dict(saved["model"])

        def fill(leaf: Any) -> Any:
            if id(leaf) in numbers:
                return saved["moments"][numbers[id(leaf)]]
            return leaf.unwrap() if isinstance(leaf, LocalNonpersistentObject) else leaf

        state = dict_list_map_outplace(fill, wanted["optimizer"])
        for part in _chained(state):
            _copy_counters(_chained(saved["optimizer"])[0], part)
        optimizer.load_state_dict(state)
    return step


def _chained(state: dict[Any, Any]) -> list[dict[str, Any]]:
    """Split experts have an optimizer of their own."""
    return list(state.values()) if 0 in state else [state]


def _copy_counters(saved: dict[str, Any], state: dict[str, Any]) -> None:
    """The loss scale, and Adam's step, wherever this kind of optimizer keeps it."""
    if "grad_scaler" in saved:
        state["grad_scaler"] = saved["grad_scaler"]
    saved, state = saved.get("optimizer", saved), state.get("optimizer", state)
    steps = [group["step"] for group in saved["param_groups"] if group.get("step") is not None]
    for group in state["param_groups"] if steps else ():
        group["step"] = steps[0]
    if "common_step" in saved.get("state", ()):
        state["state"]["common_step"] = saved["state"]["common_step"]
