"""Megatron's distributed checkpoints, in its usual folders."""

import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state

from moe_megatron.checkpoint import check_stamps
from moe_megatron.pretrain.folders import folder_of, latest_step, mark_latest
from moe_megatron.translate import layer_config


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


def save(root: Path, step: int, model: Any, optimizer: Any) -> None:
    """A checkpoint counts only once it is whole."""
    folder = folder_of(root, step)
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)  # what an interrupted save left
        folder.mkdir(parents=True)
    dist.barrier()
    dist_checkpointing.save(_state(model, optimizer, False) | {"iteration": step}, str(folder))
    dist.barrier()
    if dist.get_rank() == 0:
        mark_latest(root, step)
    dist.barrier()


def resume(root: Path, model: Any, optimizer: Any, has_our_layer: bool) -> int:
    """Load the latest checkpoint, if there is one, and return its step."""
    step = latest_step(root)
    if step:
        folder, wanted = folder_of(root, step), _state(model, optimizer, True)
        if has_our_layer:
            check_stamps(wanted["model"], layer_config(model.config), folder)
        state = dist_checkpointing.load(wanted, str(folder))
        model.module.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    return step
