"""Lets a model for long documents start from a checkpoint with fewer learned positions."""

import logging
from typing import Any

import torch
from fairseq.modules import LearnedPositionalEmbedding
from torch import nn

logger = logging.getLogger(__name__)


def extend_positions(model: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Repeat each table of positions in `state_dict` that is shorter than `model`'s own.

    Copies keep what the heads have learnt about neighbours, which new rows would not.
    """
    for name, table in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        saved = state_dict.get(key := f"{name}.weight")
        if not isinstance(table, LearnedPositionalEmbedding) or saved is None:
            continue
        first = table.num_embeddings - table.max_positions  # the rows before it are no positions
        if 0 < (learnt := len(saved) - first) < table.max_positions:
            logger.warning(
                "moe-layers: the checkpoint's %d positions are repeated to fill the %d of %s. "
                "An optimizer must start anew for that, as with --finetune-from-model",
                learnt, table.max_positions, name,
            )  # fmt: skip
            rows = first + torch.arange(table.max_positions, device=saved.device) % learnt
            state_dict[key] = torch.cat([saved[:first], saved[rows]])
