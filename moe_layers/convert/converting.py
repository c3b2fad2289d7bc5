"""From any checkpoint to any format that can hold its model. The source is only read."""

import os
from collections.abc import Callable
from pathlib import Path

from moe_layers.checkpoint import folder as own
from moe_layers.checkpoint.files import atomic, torch_save
from moe_layers.checkpoint.weights import Pile, Weights
from moe_layers.convert import finding
from moe_layers.convert.formats import (
    deepspeed,
    fairseq,
    fairseq_branches,
    megatron,
    transformers,
    tutel,
)
from moe_layers.convert.options import Options, parsed
from moe_layers.convert.upcycling import upcycled
from moe_layers.options import ConfigError

Name = str | os.PathLike[str]


def _read_state_dict(path: Path) -> Weights:
    if not (tensors := tutel.state_dict_in(torch_save.read(path))):
        raise ConfigError(f"{path} holds no state dict: give a checkpoint of a model")
    return Weights(
        "pytorch", Pile(tensors, path).rest(), format="PyTorch state dict",
        verify=lambda: torch_save.verify(path),
    )  # fmt: skip


_READERS: dict[str, Callable[[Path], Weights]] = {
    "pytorch": own.read_folder,
    "safetensors": own.read_merged,
    "state dict": _read_state_dict,
    "fairseq": fairseq.read,
    "fairseq branch": fairseq_branches.read,
    "megatron": megatron.read,
    "transformers": transformers.read,
}
_READERS_WITH_OPTIONS = {"tutel": tutel.read, "deepspeed": deepspeed.read}
# Name -> the host whose model it holds (None: any), and its writer.
_WRITERS: dict[str, tuple[str | None, Callable[[Weights, Path], None]]] = {
    "safetensors": (None, own.write_merged),
    "fairseq": ("fairseq", fairseq.write),
    "megatron": ("megatron", megatron.write),
    "transformers": ("megatron", transformers.write),
}


def read(kind: str, path: Path, options: Options | None = None) -> Weights:
    """Compares the checksums too, or a corrupt source would become a target that looks whole."""
    if options and kind not in _READERS_WITH_OPTIONS:
        raise ConfigError(f"{min(options)} cannot be given: a {kind} checkpoint has its own")
    with finding.naming_a_whole_one(kind, path, thoroughly=True):
        with_options = _READERS_WITH_OPTIONS.get(kind)
        weights = with_options(path, options) if with_options else _READERS[kind](path)
        if weights.verify:
            weights.verify()
    return weights


def _check_target(source: Path, target: Path, overwrite: bool) -> None:
    inside, around = source.resolve(), target.resolve()
    if inside.is_relative_to(around) or around.is_relative_to(inside):
        raise ConfigError(f"{target} overlaps the source, which is never changed: name another")
    if target.is_file() and around.parent == inside.parent and _is_of_a_set(source, target):
        raise ConfigError(f"{target} is a part of the source, which is never changed: name another")
    if not target.exists():
        return
    if not overwrite:
        raise ConfigError(f"{target} exists: name another, or allow it with --overwrite")
    written = {megatron.TRACKER, megatron.RELEASE, "config.json", "model.safetensors"}
    if target.is_dir() and (others := {entry.name for entry in target.iterdir()} - written):
        raise ConfigError(
            f"{target} is a folder of other things, such as {min(others)}: name another"
        )


def _is_of_a_set(source: Path, file: Path) -> bool:
    if tutel.is_pattern(source):
        return file.match(source.name.replace("{rank}", "*").replace("{size}", "*"))
    return fairseq_branches.is_part(file) and fairseq_branches.shared_file(file).name == source.name


def _write(weights: Weights, target: Path, to: str | None) -> list[str]:
    to = to or {".safetensors": "safetensors", ".pt": "fairseq"}.get(target.suffix, "megatron")
    if to not in _WRITERS:
        raise ConfigError(f"to={to!r} is not allowed: use one of {', '.join(_WRITERS)}")
    host, write = _WRITERS[to]
    if host not in (None, weights.host):
        fitting = [name for name, (of, _) in _WRITERS.items() if of in (None, weights.host)]
        raise ConfigError(
            f"this is a {weights.host} model, which {to} cannot hold: use --to "
            + " or ".join(fitting)
        )
    if to == "safetensors" and target.suffix != ".safetensors":
        raise ConfigError(f"{target} would not be recognised: end its name in .safetensors")
    layers = weights.layers  # refuses a newer format before anything is written
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(target) as draft:
            write(weights, draft)
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"{target} could not be written ({error}): nothing is changed") from None
    if to == "megatron":
        return megatron.flags(weights)
    return fairseq.flags(weights) if to == "fairseq" and layers else []


def convert_checkpoint(
    source: Name,
    target: Name,
    to: str | None = None,
    *,
    options: Options | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Write the weights of `source` as `target`. Returns the flags that the host needs for them.

    `to` is safetensors, fairseq, megatron or transformers; by default the first for a name that
    ends in .safetensors, the second for .pt, and else the third. `options` are the layer's, by
    path, where the source (Tutel's or DeepSpeed's) does not hold them.
    """
    (kind, path), target = finding.find(source), Path(target).expanduser()
    _check_target(path, target, overwrite)
    if to is None and kind == "megatron" and target.suffix != ".safetensors":
        raise ConfigError("say what to make of it: add --to transformers, or --to megatron")
    return _write(read(kind, path, parsed(options or {})), target, to)


def upcycle_checkpoint(
    source: Name,
    target: Name,
    options: Options,
    *,
    every: int = 1,
    seed: int = 1,
    overwrite: bool = False,
) -> list[str]:
    """Make a dense checkpoint of either host an MoE one. Returns the flags that the host needs.

    `options` are the layer's, by path: `num_experts` at least. `seed` draws the routers.
    """
    (kind, path), target = finding.find(source), Path(target).expanduser()
    _check_target(path, target, overwrite)
    weights = upcycled(read(kind, path), parsed(options), every, seed)
    return _write(weights, target, None if target.suffix == ".safetensors" else weights.host)
