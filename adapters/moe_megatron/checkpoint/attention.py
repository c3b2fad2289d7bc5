"""Loading a checkpoint whose attention is dense, or has a shorter `max_seq_length`."""

from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor

from moe_layers.checkpoint.weights import Weights
from moe_layers.options import ConfigError
from moe_megatron.checkpoint.sharded_state import INDEXER_KEY, LAYOUT_KEY


def _layers(keys: set[str]) -> set[str]:
    """Each sparse layer has a stamp, whatever else it has."""
    stamps = (key.removesuffix("_version") for key in keys if key.endswith("_version"))
    return {key for key in stamps if LAYOUT_KEY in key}


def check_sparse_layers(
    asked: set[str], saved: set[str], folder: Path, lenient: bool, with_optimizer: bool
) -> None:
    """Refuse other sparse layers than the checkpoint's, unless a dense model is to gain some.

    Args:
        asked: The model's keys for its attention, over all ranks.
        saved: The checkpoint's keys.
        folder: What a message calls the checkpoint.
        lenient: Whether --dist-ckpt-strictness lets keys be missing.
        with_optimizer: Whether a run is resumed, and not started from these weights.
    """
    here, there = _layers(asked), _layers(saved)
    may_gain = lenient or not (there or with_optimizer)
    if differing := there - here if may_gain else there ^ here:
        raise ConfigError(
            f"only one of this model and {folder} has {min(differing)}: "
            "use the --sparse-attention and --sparse-attention-layers that it was trained with"
            + ("" if there else ", or start a new run from its weights with --finetune")
        )
    if with_optimizer and any(INDEXER_KEY in key for key in asked - saved):
        raise ConfigError(
            f"{folder} has no indexers, so its optimizer's state does not fit: add --finetune"
        )


def ask_for_saved_layouts(model: dict[str, Any], saved: Weights) -> None:
    """Ask for what is there, in its own shape. The modules check it, and fill in the rest."""
    for name, entry in list(model.items()):
        if not (isinstance(entry, ShardedTensor) and LAYOUT_KEY in entry.key):
            continue
        if entry.key not in saved.tensors:
            del model[name]
        elif INDEXER_KEY not in entry.key:
            room = torch.empty(saved.tensors[entry.key].shape, dtype=entry.dtype, device="cpu")
            model[name] = ShardedTensor.from_rank_offsets(
                entry.key, room, replica_id=entry.replica_id
            )
