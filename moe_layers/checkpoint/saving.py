"""Save a plain PyTorch run. Each rank writes what it alone holds, and rank 0 what all do."""

import functools
import io
import json
import math
import operator
import os
import pickle
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from moe_layers import stamp
from moe_layers.checkpoint import folder as folders
from moe_layers.checkpoint import model_state
from moe_layers.checkpoint.collectives import on_every_rank
from moe_layers.checkpoint.files import atomic, safetensors
from moe_layers.checkpoint.lazy import LazyTensor, full_box
from moe_layers.checkpoint.model_state import (
    by_plain_name,
    generators,
    names_of_parameters,
    unwrapped,
)
from moe_layers.compat.state_dicts import first_shard_in
from moe_layers.options import ConfigError
from moe_layers.parallel.dtensors import local_of, part_of, reshard
from moe_layers.parallel.groups import is_dtensor
from moe_layers.parallel.shard import ParameterShard, split_parameters


class _RankFile:
    """The tensors that this rank writes, and their entries in the manifest."""

    def __init__(self) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.file = folders.file_of(self.rank)
        self.tensors: dict[str, LazyTensor] = {}
        self.entries: dict[str, dict[str, Any]] = {}  # of those that others write too

    def add(
        self, key: str, tensor: Tensor, shard: ParameterShard | None = None, of_rank: bool = False
    ) -> None:
        """A tensor that is shaped like a split parameter comes with its `shard`."""
        local = local_of(tensor)
        if type(local) not in (Tensor, nn.Parameter) or local.is_sparse:
            raise ConfigError(
                f"{key} is a {type(local).__name__} ({local.layout}), which cannot be saved: "
                "make it a plain, dense tensor first"
            )
        if local.is_meta:
            raise ConfigError(f"{key} is on the meta device: call to_empty, and fill it first")
        part = part_of(tensor, shard if tensor.dim() else None)
        self.entries[key] = {"shape": [*part.whole_shape], "pieces": [], "elements": 0}
        for here, there in part.pieces if part.is_first or of_rank else ():
            self._add_piece(key, part.local[here], part.whole_shape, there)

    def _add_piece(self, key: str, tensor: Tensor, shape: Any, place: Any) -> None:
        pieces = self.entries[key]["pieces"]
        self.entries[key]["elements"] += tensor.numel()
        name = f"{key}#{len(pieces)}"
        pieces.append((self.file, name, [cut.start for cut in full_box(shape, place)]))
        self.tensors[name] = LazyTensor.of(tensor)


def _rank_file(model: nn.Module, optimizer: torch.optim.Optimizer | None, extra: Any) -> _RankFile:
    if path := first_shard_in(extra):
        raise ConfigError(
            f"extra{path} is split over ranks, and only rank 0's `extra` is saved: put a second "
            "model into an nn.ModuleDict with the first, and save a second optimizer with a call "
            "of its own, in another folder"
        )
    contents, weights = _RankFile(), by_plain_name(model.state_dict())
    weights |= model_state.whole_stamps(weights)
    shards = by_plain_name(model_state.split_keys(model))
    state: dict[str, Any] = {"extra": extra, "model": {}, "optimizer": None}
    for name, value in weights.items():
        if isinstance(value, Tensor):
            contents.add(folders.MODEL + name, value, shards.get(name))
        else:
            state["model"][name] = value
    if optimizer is not None:
        names, packed = names_of_parameters(model, optimizer), optimizer.state_dict()
        flat, others = [name for group in names for name in group], dict[str, Any]()
        split = split_parameters(model)
        trained = [weight for group in optimizer.param_groups for weight in group["params"]]
        for index, values in packed["state"].items():
            for kind, value in values.items():
                key, weight = f"{folders.OPTIMIZER}{flat[index]}/{kind}", trained[index]
                if isinstance(value, Tensor):
                    model_state.refuse_unlike(key, value, weight, split)
                    contents.add(key, value, split.get(weight))
                else:
                    if weight in split or is_dtensor(weight):
                        _refuse_nested(key, value)
                    others.setdefault(flat[index], {})[kind] = value
        state["optimizer"] = {
            "kind": type(optimizer).__name__,
            "names": names,
            "groups": packed["param_groups"],
            "others": others,
        }
    for device, module in generators().items():
        contents.add(
            f"{folders.RANDOM}{contents.rank}/{device}", module.get_rng_state(), of_rank=True
        )
    contents.add(folders.STATE, _serialized(state))
    return contents


def _refuse_nested(key: str, value: Any) -> None:
    if any(isinstance(leaf, Tensor) and leaf.dim() for leaf in tree_leaves(value)):
        raise ConfigError(
            f"{key} nests the tensors of a split weight in a {type(value).__name__}, so only rank "
            "0's would be saved: use torch.distributed.checkpoint, or another optimizer"
        )


def _serialized(state: dict[str, Any]) -> Tensor:
    """What could not be loaded safely is refused now, and not when it is needed."""
    try:
        torch.save(state, content := io.BytesIO())
        torch.load(io.BytesIO(content.getvalue()), map_location="meta", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        named = next((line for line in str(error).splitlines() if "GLOBAL" in line), error)
        raise ConfigError(
            "`extra` may hold only tensors, numbers, text, and lists and dicts of them: pass an "
            f"object's state_dict() in its place ({str(named).strip()[:150]})"
        ) from None
    return torch.frombuffer(bytearray(content.getvalue()), dtype=torch.uint8)


def save_checkpoint(
    root: str | os.PathLike[str],
    step: int,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    extra: Mapping[str, Any] | None = None,
    *,
    keep: int | None = None,
) -> Path:
    """Save a run, so that it resumes on any parallel layout. Call it on every rank.

    The checkpoint appears whole or not at all. If one rank fails, all raise.

    Args:
        root: the folder of the run's checkpoints. All ranks must see it.
        step: the training step, which no checkpoint in `root` has yet.
        model: the whole model, wrapped or not.
        optimizer: saved too, if given. Where experts are split, its state must be elementwise.
        extra: tensors, numbers, text, lists and dicts, such as the schedule's state and the place
            in the data. Rank 0's is saved, so tensors that are split over ranks are refused.
        keep: once this checkpoint is whole, delete all but this many of those up to `step`.

    Returns:
        The checkpoint's folder, `root/step-NNNNNNNN`.
    """
    if (step := operator.index(step)) < 0 or (keep is not None and keep < 1):
        raise ConfigError(f"step={step}, keep={keep} is not allowed: use step >= 0 and keep >= 1")
    model, folder = unwrapped(model), folders.folder_of(Path(root).expanduser(), step)
    reshard(model)
    draft, leads = atomic.draft_of(folder), not dist.is_initialized() or dist.get_rank() == 0

    def prepare() -> None:
        if leads:
            if folder.exists():
                raise ConfigError(f"{folder} exists: delete it, or save under another step")
            for stale in folder.parent.glob(atomic.draft_of(Path("step-*")).name):
                atomic.remove(stale)
            draft.mkdir(parents=True)

    def write() -> tuple[str, dict[str, int], dict[str, Any]]:
        contents = _rank_file(model, optimizer, dict(extra or {}))
        checksum = safetensors.write(path := draft / contents.file, contents.tensors, {})
        atomic.flush(path)
        return contents.file, {"bytes": path.stat().st_size, "crc32": checksum}, contents.entries

    def publish(written: list[Any]) -> None:
        if leads:
            (draft / folders.MANIFEST).write_text(json.dumps(_manifest(model, step, written)))
            atomic.publish(draft, folder)
            earlier = folders.folders_in(folder.parent)
            for old in earlier[earlier.index(folder) + keep :] if keep else ():
                atomic.remove(old.rename(atomic.draft_of(old)))

    on_every_rank(prepare)
    try:
        on_every_rank(functools.partial(publish, on_every_rank(write)))
    finally:
        if leads:
            atomic.remove(draft)
    return folder


def _manifest(model: nn.Module, step: int, written: list[Any]) -> dict[str, Any]:
    tensors, elements = dict[str, Any](), Counter[str]()
    for _, _, entries in written:
        for key, entry in entries.items():
            elements[key] += entry.pop("elements")
            tensors.setdefault(key, entry | {"pieces": []})["pieces"] += entry["pieces"]
    for key, entry in tensors.items():
        if elements[key] != math.prod(entry["shape"]):
            raise ConfigError(
                f"the ranks' parts of {key} do not make one tensor, so nothing was saved: all "
                "ranks must hold one model. Pipeline stages need torch.distributed.checkpoint"
            )
    return {
        "format": stamp.FORMAT_VERSION,
        "step": step,
        "layout": model_state.layout_of(model),
        "files": {file: facts for file, facts, _ in written},
        "tensors": tensors,
    }
