"""Resume a plain PyTorch run on any parallel layout. A rank reads only its own shards."""

import io
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layers import stamp
from moe_layers.checkpoint import folder as folders
from moe_layers.checkpoint import merged, model_state
from moe_layers.checkpoint.collectives import on_every_rank
from moe_layers.checkpoint.files.damage import DamagedError, with_remedy
from moe_layers.checkpoint.files.memory import bytes_of, compact
from moe_layers.checkpoint.lazy import LazyTensor
from moe_layers.checkpoint.model_state import by_plain_name, plain_name
from moe_layers.checkpoint.weights import TensorPool, listed
from moe_layers.options import ConfigError
from moe_layers.parallel.dtensors import part_of, reshard
from moe_layers.parallel.groups import is_dtensor
from moe_layers.parallel.shard import ParameterShard, split_parameters

# What other trainers leave in a folder of checkpoints. `missing_ok` must not take it for empty.
_OF_OTHER_TRAINERS = (
    "latest", "latest_checkpointed_iteration.txt", "iter_*/metadata.json", "checkpoint*.pt",
    "*-shared.pt", ".metadata", "metadata.json",
)  # fmt: skip


class Resumed(NamedTuple):
    """The `step` and the `extra` that `save_checkpoint` was given."""

    step: int
    extra: dict[str, Any]


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    missing_ok: bool = False,
) -> Resumed:
    """Load a checkpoint that was saved on any parallel layout. Call it on every rank.

    Keys, shapes and options are checked before any weight is changed. If one rank fails, all raise.

    Args:
        path: the `root` of `save_checkpoint` (for its latest), one of its folders, or a safetensors
            file.
        model: the whole model, wrapped or not. It is filled in place.
        optimizer: restored too, if given. On the saved parallel layout, so is the random state.
        missing_ok: accept a `path` that does not exist or holds no checkpoint yet.

    Returns:
        `(step, extra)` as they were saved; `(0, {})` if `missing_ok` applied.

    Raises:
        ConfigError: the checkpoint is damaged, or is that of another model or optimizer.
    """
    found = []
    on_every_rank(
        lambda: found.append(
            _load(Path(path).expanduser(), model_state.unwrapped(model), optimizer, missing_ok)
        )
    )
    return found[0]


def _find(path: Path, missing_ok: bool) -> Path | None:
    roots = (path / "checkpoints", path)  # the first is that of a recipe's `out`
    found = next((folder for root in roots for folder in folders.folders_in(root)), path)
    if merged.is_checkpoint(found) or folders.is_checkpoint(found):
        return found
    taken = found != path or path.is_file()
    if missing_ok and not (taken or any(any(r.glob(p)) for r in roots for p in _OF_OTHER_TRAINERS)):
        return None
    if not path.exists():
        raise ConfigError(f"{path} does not exist: give a folder of checkpoints, or one of them")
    raise ConfigError(
        f"{found} holds no checkpoint of save_checkpoint, and is no safetensors file: "
        "for other formats, see `moe-layers convert --help`"
    )


def _open_verified(path: Path, rank: int = 0, ranks: int = 1) -> folders.Folder:
    """The ranks share out the work of comparing the checksums."""
    folder = folders.open_folder(path)
    folders.verify(path, dict([*folder.manifest["files"].items()][rank::ranks]))
    return folder


def _load(
    given: Path, model: nn.Module, optimizer: torch.optim.Optimizer | None, missing_ok: bool
) -> Resumed:
    if (path := _find(given, missing_ok)) is None:
        return Resumed(0, {})
    reshard(model)
    if merged.is_checkpoint(path):
        if optimizer is not None:
            raise ConfigError(f"{path} holds weights alone: load it without the optimizer")
        weights = merged.read_weights(path)
        _load_model(model, weights.tensors, {}, path)
        return Resumed(weights.step or 0, {})
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    try:
        folder = _open_verified(path, rank, ranks)
    except DamagedError as error:
        others = (other for other in folders.folders_in(path.parent) if other != path)
        remedy = folders.how_to_resume(path)
        raise with_remedy(error, others, _open_verified, lambda _: remedy) from None
    content = compact(folder.tensors[folders.STATE])
    state = torch.load(io.BytesIO(bytes_of(content)), map_location="cpu", weights_only=True)
    if optimizer is not None:
        _check_optimizer(state["optimizer"], model, optimizer, path)
    _load_model(model, folder.under(folders.MODEL), state["model"], path)
    if optimizer is not None:
        _load_optimizer(optimizer, state["optimizer"], folder.under(folders.OPTIMIZER), model)
        _load_random_state(folder, model)
    return Resumed(folder.manifest["step"], state["extra"])


def _read_into(tensor: Tensor, saved: LazyTensor, shard: ParameterShard | None) -> Tensor:
    part = part_of(tensor, shard)
    for here, there in part.pieces:
        part.local[here] = saved.read(there)
    return tensor


@torch.no_grad()
def _load_model(
    model: nn.Module, tensors: dict[str, LazyTensor], others: dict[str, Any], path: Path
) -> None:
    """Names, shapes and options are checked before any weight is changed."""
    pool, others = TensorPool(by_plain_name(tensors), path), by_plain_name(others)
    state, shards = model.state_dict(keep_vars=True), model_state.split_keys(model)
    for name, own_stamp in by_plain_name(model_state.whole_stamps(state)).items():
        if name in pool:
            layer = name.removesuffix(stamp.KEY).rstrip(".")
            stamp.check(pool.take(name).read(), stamp.config_of(own_stamp), layer)
    weights = {}
    for key, value in list(state.items()):
        name = plain_name(key)
        optional = name.rpartition(".")[2] in (stamp.KEY, "layout_version")
        if isinstance(value, nn.Parameter):
            if value.is_meta:
                raise ConfigError(f"{key} is on the meta device: call to_empty on the model first")
            weights[key] = pool.take(
                name, shards[key].whole_shape if key in shards else value.shape
            )
        elif name in others:
            state[key] = others[name]
        elif name in pool or not optional:
            state[key] = pool.take(name).read()
    pool.finish()
    model.load_state_dict(state)  # buffers and hooks; the parameters are given themselves
    for key, saved in weights.items():
        _read_into(state[key], saved, shards.get(key))


def _check_optimizer(
    saved: dict[str, Any] | None, model: nn.Module, optimizer: torch.optim.Optimizer, path: Path
) -> None:
    if saved is None:
        raise ConfigError(f"{path} holds no optimizer: load it without one")
    if saved.get("kind", kind := type(optimizer).__name__) != kind:
        raise ConfigError(f"{path} holds the state of {saved['kind']}: use that, and not {kind}")
    saved_names = [[plain_name(name) for name in group] for group in saved["names"]]
    if saved_names != (names := model_state.names_of_parameters(model, optimizer)):
        before, now = (
            {f"{name} (group {number})" for number, group in enumerate(groups) for name in group}
            for groups in (saved_names, names)
        )
        raise ConfigError(
            f"the optimizer differs from the one in {path} in {listed(before ^ now) or 'its order'}"
            ": build it as it was built then, or load without it"
        )


def _load_optimizer(
    optimizer: torch.optim.Optimizer,
    saved: dict[str, Any],
    tensors: dict[str, LazyTensor],
    model: nn.Module,
) -> None:
    flat = [name for group in saved["names"] for name in group]
    indices, state = {name: index for index, name in enumerate(flat)}, defaultdict[int, Any](dict)
    for name, values in saved["others"].items():
        state[indices[name]].update(values)
    split = split_parameters(model)
    trained = [weight for group in optimizer.param_groups for weight in group["params"]]
    for key, tensor in tensors.items():
        name, _, kind = key.rpartition("/")
        weight = trained[indices[name]]
        if tensor.shape and (weight in split or is_dtensor(weight)):
            model_state.refuse_unlike(key, tensor, weight, split)
            like = torch.empty_like(weight, dtype=tensor.dtype)
            state[indices[name]][kind] = _read_into(like, tensor, split.get(weight))
        else:
            state[indices[name]][kind] = compact(tensor)
    optimizer.load_state_dict({"state": dict(state), "param_groups": saved["groups"]})


def _load_random_state(folder: folders.Folder, model: nn.Module) -> None:
    """On another parallel layout other ranks share tokens, so each keeps the state it has."""
    if folder.manifest["layout"] != model_state.layout_of(model):
        return
    saved = folder.under(f"{folders.RANDOM}{dist.get_rank() if dist.is_initialized() else 0}/")
    for device, module in model_state.generators().items():
        if device in saved:
            module.set_rng_state(saved[device].read())
