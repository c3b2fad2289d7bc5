"""Resume a plain PyTorch run on any layout. A rank reads its own share, a tensor at a time."""

import io
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layers import stamp
from moe_layers.checkpoint import folder as own
from moe_layers.checkpoint import model_state
from moe_layers.checkpoint.files import raw
from moe_layers.checkpoint.lazy import Lazy
from moe_layers.checkpoint.model_state import by_plain_name, plain_name, unwrapped
from moe_layers.checkpoint.saving import generators, names_of_parameters, on_every_rank
from moe_layers.checkpoint.weights import Pile, listed
from moe_layers.convert import finding
from moe_layers.options import ConfigError
from moe_layers.parallel.shard import ParameterShard, split_parameters


class Resumed(NamedTuple):
    step: int
    extra: dict[str, Any]


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    missing_ok: bool = False,
) -> Resumed:
    """Call it on every rank. With `optimizer`, on the saved layout, the random state returns too.

    `path` is the `root` of `save_checkpoint` (for its latest), one of its folders, or a safetensors
    file. With `missing_ok`, a root that holds no checkpoint yet gives step 0.
    """
    found = []
    on_every_rank(
        lambda: found.append(
            _load(Path(path).expanduser(), unwrapped(model), optimizer, missing_ok)
        )
    )
    return found[0]


def _load(
    path: Path, model: nn.Module, optimizer: torch.optim.Optimizer | None, missing_ok: bool
) -> Resumed:
    if missing_ok and (not path.exists() or (path.is_dir() and not finding.holds_checkpoint(path))):
        return Resumed(0, {})
    kind, path = finding.find(path)
    if kind not in ("pytorch", "safetensors"):
        raise ConfigError(f"{path} is a {kind} checkpoint: see `moe-layers convert --help`")
    if kind == "safetensors":
        if optimizer is not None:
            raise ConfigError(f"{path} holds weights alone: load it without the optimizer")
        merged = own.read_merged(path)
        _load_model(model, merged.tensors, {}, path)
        return Resumed(merged.step or 0, {})
    with finding.naming_a_whole_one(kind, path, thoroughly=True):
        folder = own.open_folder(path)
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        own.verify(path, dict([*folder.manifest["files"].items()][rank::ranks]))
    content = raw.compact(folder.tensors[own.STATE])
    state = torch.load(io.BytesIO(raw.bytes_of(content)), map_location="cpu", weights_only=True)
    if optimizer is not None:
        _check_optimizer(state["optimizer"], model, optimizer, path)
    _load_model(model, folder.under(own.MODEL), state["model"], path)
    if optimizer is not None:
        _load_optimizer(optimizer, state["optimizer"], folder.under(own.OPTIMIZER), model)
        _load_random_state(folder, model)
    return Resumed(folder.manifest["step"], state["extra"])


def _own_share(saved: Lazy, shard: ParameterShard | None, into: Tensor | None = None) -> Tensor:
    if shard is None or not saved.shape:
        return raw.compact(saved) if into is None else into.copy_(saved.read())
    local = torch.empty(shard.shape, dtype=saved.dtype) if into is None else into
    for here, there in shard.pieces():
        local[here] = saved.read(there)
    return local


@torch.no_grad()
def _load_model(
    model: nn.Module, tensors: dict[str, Lazy], others: dict[str, Any], path: Path
) -> None:
    """Names, shapes and options are checked before any weight is changed."""
    pile, others = Pile(by_plain_name(tensors), path), by_plain_name(others)
    state, shards = model.state_dict(keep_vars=True), model_state.split_keys(model)
    for name, own_stamp in by_plain_name(model_state.whole_stamps(state)).items():
        if name in pile:
            layer = name.removesuffix(stamp.KEY).rstrip(".")
            stamp.check(pile.take(name).read(), stamp.config_of(own_stamp), layer)
    weights = {}
    for key, value in list(state.items()):
        name = plain_name(key)
        optional = name.rpartition(".")[2] in (stamp.KEY, "layout_version")
        if isinstance(value, nn.Parameter):
            weights[key] = pile.take(
                name, shards[key].whole_shape if key in shards else value.shape
            )
        elif name in others:
            state[key] = others[name]
        elif name in pile or not optional:
            state[key] = pile.take(name).read()
    pile.finish()
    model.load_state_dict(state)  # buffers and hooks; the parameters are given themselves
    for key, saved in weights.items():
        _own_share(saved, shards.get(key), state[key])


def _check_optimizer(
    saved: dict[str, Any] | None, model: nn.Module, optimizer: torch.optim.Optimizer, path: Path
) -> None:
    if saved is None:
        raise ConfigError(f"{path} holds no optimizer: load it without one")
    if saved.get("kind", kind := type(optimizer).__name__) != kind:
        raise ConfigError(f"{path} holds the state of {saved['kind']}: use that, and not {kind}")
    saved_names = [[plain_name(name) for name in group] for group in saved["names"]]
    if saved_names != (names := names_of_parameters(model, optimizer)):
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
    tensors: dict[str, Lazy],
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
        state[indices[name]][kind] = _own_share(tensor, split.get(trained[indices[name]]))
    optimizer.load_state_dict({"state": dict(state), "param_groups": saved["groups"]})


def _load_random_state(folder: own.Folder, model: nn.Module) -> None:
    """On another layout, the ranks that share tokens are others, and keep the seeds they have."""
    if folder.manifest["layout"] != model_state.layout_of(model):
        return
    saved = folder.under(f"{own.RANDOM}{dist.get_rank() if dist.is_initialized() else 0}/")
    for device, module in generators().items():
        if device in saved:
            module.set_rng_state(saved[device].read())
