"""Split experts are gathered into the one file that a single process would have written.

So the file opens on any parallel layout and in any of fairseq's tools, and fairseq's rules for
keeping checkpoints apply unchanged. No rank needs the memory for it: rank 0 gathers into scratch
files, and a loading rank maps the file and copies out its own shard.
"""

import copy
import math
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils, utils
from torch import Tensor

from moe_fairseq.config.flags import PARALLEL_SIZES
from moe_layers.checkpoint import model_state
from moe_layers.checkpoint.files import torch_save
from moe_layers.convert.finding import explaining_damage
from moe_layers.convert.formats.fairseq import FairseqFormat
from moe_layers.parallel.shard import ParameterShard, shard_of


def _copies_of_weights(state: dict[str, Any]) -> list[dict[str, Any]]:
    extras = [state["extra_state"].get(name) for name in ("ema", "ema_fp32_params")]
    return [weights for weights in (state["model"], *extras) if weights]


def _expert_tensors(
    state: dict[str, Any], trainer: Any
) -> Iterator[tuple[Any, Any, ParameterShard]]:
    """Where in `state` each tensor that is shaped like an expert parameter lies: container, key."""
    model = trainer.get_model()
    shards = model_state.split_keys(model)
    for weights in _copies_of_weights(state):
        yield from ((weights, name, shards[name]) for name in shards if name in weights)
    parameters = chain(model.parameters(), trainer.get_criterion().parameters())
    trained = [shard_of(parameter) for parameter in parameters if parameter.requires_grad]
    moments = (state.get("last_optimizer_state") or {}).get("state", {})
    for index, shard in enumerate(trained):
        for key, value in moments.get(index, {}).items():
            if shard and shard.is_split and isinstance(value, Tensor) and value.dim():
                yield moments[index], key, shard


def gather(state: dict[str, Any], trainer: Any, scratch: Path) -> dict[str, Any]:
    """Put all ranks' experts together. Every rank must call it.

    Args:
        state: This rank's `Trainer.state_dict()`.
        trainer: Its `SplitExpertsTrainer`.
        scratch: A folder for the files that back the gathered tensors.

    Returns:
        The full state on rank 0, and an empty dict on the others.
    """

    def allocate(shape: Sequence[int]) -> Tensor:
        """In fp32, to which fairseq would otherwise convert it in memory."""
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=scratch) as file:
            size = math.prod(shape)
            # So that a full disk is an error now, and not a crash later.
            os.posix_fallocate(file.fileno(), 0, 4 * size)
            return torch.from_file(file.name, True, size, dtype=torch.float32).view(*shape)

    # The containers are the optimizer's own, so they are copied.
    state = utils.apply_to_sample(lambda tensor: tensor, state)
    for container, key, shard in _expert_tensors(state, trainer):
        container[key] = model_state.gather(container[key], shard, allocate)
    if not trainer.is_data_parallel_master:
        return {}
    stamps = model_state.whole_stamps(trainer.get_model().state_dict())
    for weights in _copies_of_weights(state):
        weights.update(stamps)
    # Whoever builds the model from the file builds it whole.
    flags = state["cfg"]["model"] = copy.copy(state["cfg"]["model"])
    (flags if isinstance(flags, dict) else vars(flags)).update(dict.fromkeys(PARALLEL_SIZES, 1))
    return state


def refuse_damaged(path: Path) -> None:
    """Name a damaged checkpoint and the remedy, where torch would speak of a zip archive.

    Args:
        path: The checkpoint. One that is not a local file is left to fairseq.
    """
    if path.is_file() and not _is_older_than_zip(path):
        with explaining_damage(FairseqFormat(), path):
            torch_save.read(path)


def _is_older_than_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def load_shard(path: str, trainer: Any) -> dict[str, Any]:
    """Read a full checkpoint, keeping only this rank's part of each expert tensor.

    Args:
        path: A local file.
        trainer: The `SplitExpertsTrainer` that will load the result.

    Returns:
        A state as from `Trainer.state_dict()`, on the CPU.
    """
    state = checkpoint_utils.torch.load(path, map_location="cpu", mmap=True)
    for container, key, shard in _expert_tensors(state, trainer):
        if container[key].shape == shard.whole_shape:  # the stamp explains any other shape
            container[key] = shard.take(container[key])
    # Nothing may stay mapped, since the next save overwrites this file.
    own: dict[str, Any] = utils.apply_to_sample(torch.clone, state)
    return own
