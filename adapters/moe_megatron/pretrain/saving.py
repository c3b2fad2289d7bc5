"""Megatron's distributed checkpoints, in its usual folders."""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state

from moe_layers import stamp
from moe_layers.checkpoint.collectives import on_every_rank
from moe_layers.convert import finding
from moe_layers.convert.formats import megatron
from moe_layers.monitoring.metrics import replace_text
from moe_layers.options import ALLOW_VARIABLE, ConfigError, allowed_changes
from moe_megatron.checkpoint import integrity, resuming, retention, transformer_engine
from moe_megatron.config.translate import layer_config
from moe_megatron.pretrain import arguments, setup, vocabulary

resuming.install()


def _modules(model: Any) -> dict[str, Any]:
    """Each chunk's, under the stock script's names."""
    if len(chunks := setup.as_chunks(model)) == 1:
        return {"model": chunks[0].module}
    return {f"model{number}": chunk.module for number, chunk in enumerate(chunks)}


def _state(model: Any, optimizer: Any, loading: bool) -> dict[str, Any]:
    metadata = {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        # These two give the optimizer's state the same keys and shapes on every parallel layout.
        "distrib_optim_sharding_type": "fully_reshardable",
        "chained_optim_avoid_prefix": True,
    }
    modules = _modules(model)
    state = {name: one.sharded_state_dict(metadata=metadata) for name, one in modules.items()}
    if optimizer is None:
        return state
    moments = optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)
    return state | {"optimizer": moments}


def save(
    args: argparse.Namespace, step: int, model: Any, optimizer: Any, valid_loss: float | None = None
) -> None:
    """Write a checkpoint, which counts only once it is complete and the tracker file names it.

    Args:
        args: The script's arguments.
        step: The number of steps taken.
        model: The model in Megatron's `DistributedDataParallel`, or a list of its chunks.
        optimizer: Its optimizer.
        valid_loss: The held-out loss, if this step was validated.
    """
    folder, is_rank_0 = megatron.folder_of(args.save, step), dist.get_rank() == 0

    def prepare() -> None:
        shutil.rmtree(folder, ignore_errors=True)  # what an interrupted save left
        folder.mkdir(parents=True)

    def publish() -> None:
        resuming.open_checkpoint(folder)  # a writer's failure must not go unnoticed
        if valid_loss is not None:
            retention.record_loss(folder, valid_loss)
        replace_text(args.save / megatron.TRACKER, str(step))
        if args.keep_checkpoints:
            retention.prune(args.save, step, args.keep_checkpoints)

    config = setup.as_chunks(model)[0].config
    sizes = {name: size for name, size in vars(config).items() if "_parallel_size" in name}
    settings = arguments.settings_of(args) | sizes | {"world_size": dist.get_world_size()}
    state = _state(model, optimizer, False) | {"iteration": step, "settings": settings}
    state["checkpoint_version"] = 3.0  # or the stock script would reorder the attention's heads
    with integrity.explaining_full_disk(folder):
        on_every_rank(lambda: prepare() if is_rank_0 else None)
        try:
            dist_checkpointing.save(state, str(folder))
        except integrity.DiskFullError:
            shutil.rmtree(folder, ignore_errors=True)  # so that the logs have room for the error
            raise
        dist.barrier()
        on_every_rank(lambda: publish() if is_rank_0 else None)


def resume(args: argparse.Namespace, model: Any, optimizer: Any) -> int:
    """Load the latest checkpoint in `--save`, or else the weights in `--load`, if there are any.

    Args:
        args: The script's arguments.
        model: The model in Megatron's `DistributedDataParallel`, or a list of its chunks.
        optimizer: Its optimizer.

    Returns:
        The number of steps taken so far.
    """
    folder = megatron.latest_in(args.save) if args.save else None
    whole_run = folder is not None and folder.name != megatron.RELEASE
    if folder is None and args.load:
        format, folder = finding.find(args.load)
        if not isinstance(format, megatron.MegatronFormat):
            raise ConfigError(
                f"--load {args.load} is a {format.name} checkpoint: use `moe-layers convert`"
            )
    if folder is None:
        return 0
    try:
        weights = resuming.open_checkpoint(folder)
        _refuse_changes(args, setup.as_chunks(model)[0].config, folder)
        vocabulary.check_against_source(weights, args, folder)
    except ConfigError:
        integrity.verify(folder)  # a damaged setting looks like a changed one
        raise
    args.origin = megatron.origin_of(weights)
    if whole_run:
        vocabulary.keep_softmax_of(weights, args)
    request = _state(model, optimizer if whole_run else None, True)
    saved = dist_checkpointing.load(request, str(folder))
    for name, module in _modules(model).items():
        transformer_engine.load_weights(module, saved[name])
    if not whole_run:
        optimizer.reload_model_params()
        return 0
    optimizer.load_state_dict(saved["optimizer"])
    return int(saved["iteration"])


def _refuse_changes(args: argparse.Namespace, config: Any, folder: Path) -> None:
    saved = resuming.open_checkpoint(folder)
    defaults = megatron.architecture_fields(saved.settings)
    before = defaults | arguments.with_latent_defaults(saved.settings)
    now = defaults | arguments.settings_of(args)
    for name in defaults if saved.settings else ():
        checked_elsewhere = name in megatron.SHOWN_BY_TENSORS or (
            name.startswith("moe_") and saved.layers
        )
        if before[name] != now[name] and not checked_elsewhere and name not in allowed_changes():
            raise ConfigError(
                f"{name} is {now[name]!r} here and {before[name]!r} in {folder}: use the "
                f"checkpoint's value. To change it on purpose, set {ALLOW_VARIABLE}={name}"
            )
    if not args.spec and config.num_moe_experts:  # Megatron's own layer must route as ours did
        for prefix in saved.layers:
            stamp.check(saved.tensors[prefix + stamp.KEY].read(), layer_config(config), prefix[:-1])
