"""Split experts are gathered into the one file that a single process would have written.

So the file opens on any parallel layout and in any of fairseq's tools, and fairseq's rules for
keeping checkpoints apply unchanged. No rank needs the memory for it: rank 0 gathers into scratch
files, and a loading rank maps the file and copies out its own shard.
"""

import copy
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from fairseq import checkpoint_utils, utils
from torch import Tensor

from moe_fairseq.checkpoint.failures import explaining_full_disk
from moe_fairseq.checkpoint.flat_state import unflatten
from moe_fairseq.config.flags import PARALLEL_SIZES
from moe_layers.checkpoint import model_state
from moe_layers.parallel.groups import rank_in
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
    trained = [shard_of(parameter) for parameter in trainer.trained_parameters()]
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
    ranks, is_writer = trainer.checkpoint_ranks, trainer.is_data_parallel_master
    # The containers are the optimizer's own, so they are copied.
    state = utils.apply_to_sample(lambda tensor: tensor, state)
    places = list(_expert_tensors(state, trainer))

    def allocate() -> list[Tensor]:
        with explaining_full_disk(str(scratch)):
            return [
                _on_disk(shard.whole_shape, container[key].dtype, scratch)
                for container, key, shard in places
                if is_writer
            ]

    wholes = ranks.run(allocate)  # all of them first, while a failure leaves no rank sending
    # Groups that a user made may hold the ranks in any order, so each rank says what it has.
    senders = ranks.exchange([_part_to_send(shard) for *_, shard in places])
    for index, (container, key, shard) in enumerate(places):
        local = container[key].detach().to(trainer.device)
        if is_writer:
            container[key] = wholes[index]
            _receive(wholes[index], local, shard, [one[index] for one in senders], ranks.group)
        elif _part_to_send(shard):
            dist.send(local.contiguous(), group=ranks.group, group_dst=0)
    if not is_writer:
        return {}
    stamps = model_state.whole_stamps(trainer.get_model().state_dict())
    for weights in _copies_of_weights(state):
        weights.update(stamps)
    # Whoever builds the model from the file builds it whole.
    flags = state["cfg"]["model"] = copy.copy(state["cfg"]["model"])
    fields = flags if isinstance(flags, dict) else vars(flags)
    fields.update({name: 1 for name in PARALLEL_SIZES if name in fields})
    return state


def _on_disk(shape: Sequence[int], dtype: torch.dtype, folder: Path) -> Tensor:
    """Half precision becomes fp32, to which fairseq would otherwise convert it in memory."""
    dtype = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        size = math.prod(shape)
        # So that a full disk is an error now, and not a crash later.
        os.posix_fallocate(file.fileno(), 0, dtype.itemsize * size)
        return torch.from_file(file.name, True, size, dtype=dtype).view(*shape)


def _part_to_send(shard: ParameterShard) -> tuple[int, int] | None:
    """This rank's expert and tensor ranks, if it is the first of its replicas."""
    return None if rank_in(shard.groups.replica) else (shard.expert_rank, shard.tensor_rank)


def _receive(
    whole: Tensor, local: Tensor, shard: ParameterShard, parts: list[Any], group: Any
) -> None:
    """Fill `whole` on rank 0, one rank at a time. `parts` has each rank's `_part_to_send`."""
    for source, place in enumerate(parts):
        if place is None:
            continue
        theirs, part = replace(shard, expert_rank=place[0], tensor_rank=place[1]), local
        if source:
            part = local.new_empty(theirs.shape)
            dist.recv(part, group=group, group_src=source)
        for here, there in theirs.pieces():
            whole[there] = part[here]


def load_shard(path: str, trainer: Any) -> dict[str, Any]:
    """Read a full checkpoint, keeping only this rank's part of each expert tensor.

    Args:
        path: A local file.
        trainer: The `SplitExpertsTrainer` that will load the result.

    Returns:
        A state as from `Trainer.state_dict()`, on the CPU.
    """
    state = checkpoint_utils.torch.load(path, map_location="cpu", mmap=True)
    unflatten(state.get("last_optimizer_state"), trainer.whole_shapes())
    for container, key, shard in _expert_tensors(state, trainer):
        if container[key].shape == shard.whole_shape:  # the stamp explains any other shape
            container[key] = shard.take(container[key])
    # Nothing may stay mapped, since the next save overwrites this file.
    own: dict[str, Any] = utils.apply_to_sample(torch.clone, state)
    return own
