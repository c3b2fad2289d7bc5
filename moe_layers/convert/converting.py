"""From any checkpoint to any format that can hold its model. The source is only read."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from moe_layers.checkpoint.files import atomic
from moe_layers.checkpoint.weights import PLAIN_PYTORCH, Weights
from moe_layers.convert.finding import Found, explaining_damage, find
from moe_layers.convert.formats import megatron
from moe_layers.convert.formats.pytorch.state_dict import StateDictTarget
from moe_layers.convert.formats.transformers.files import pack
from moe_layers.convert.host_flags import host_flags
from moe_layers.convert.hub import local_copy
from moe_layers.convert.options import Options, parsed
from moe_layers.convert.protocol import Format
from moe_layers.convert.registry import writers
from moe_layers.convert.transforms.averaging import averaged
from moe_layers.convert.transforms.upcycling import upcycled
from moe_layers.options import ConfigError

Name = str | os.PathLike[str]


def read_verified(source: Found, options: Options | None = None) -> Weights:
    """Open a checkpoint and compare its checksums, or its damage would pass into a fresh target.

    Args:
        source: what `find` returned.
        options: the layers' options by path, for a format that does not store them.

    Returns:
        The model's weights.
    """
    format, path = source
    if options and not format.takes_options:
        raise ConfigError(f"{min(options)} cannot be given: a {format.name} checkpoint has its own")
    with explaining_damage(format, path, checksums=True):
        weights = format.read(path, options)
        if weights.verify:
            weights.verify()
    return weights


def _spare(source: Found, target: Path) -> None:
    ours, theirs = source.path.resolve(), target.resolve()
    if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
        raise ConfigError(f"{target} overlaps the source, which is never changed: name another")
    beside = target.is_file() and theirs.parent == ours.parent
    if beside and source.format.is_part(source.path, target):
        raise ConfigError(f"{target} is a part of the source, which is never changed: name another")


def _check_target(sources: list[Found], target: Path, overwrite: bool) -> None:
    for source in sources:
        _spare(source, target)
    if not target.exists():
        return
    if not overwrite:
        raise ConfigError(f"{target} exists: name another, or allow it with --overwrite")
    _refuse_other_things(target, [format.optional_entries for format in writers().values()])


def _refuse_other_things(target: Path, replaced: list[tuple[str, ...]]) -> None:
    written = set[str]().union(*replaced, *(format.folder_entries for format in writers().values()))
    if target.is_dir() and (others := {entry.name for entry in target.iterdir()} - written):
        raise ConfigError(
            f"{target} is a folder of other things, such as {min(others)}: name another"
        )


def _writer_by_suffix(target: Path) -> Format:
    by_suffix = {format.suffix: format for format in writers().values()}
    return by_suffix.get(target.suffix, by_suffix[""])


def _writer_named(name: str) -> Format:
    if name not in (known := writers()):
        raise ConfigError(f"to={name!r} is not allowed: use one of {', '.join(known)}")
    return known[name]


def _write(weights: Weights, target: Path, format: Format) -> list[str]:
    if format.host not in (None, weights.host):
        fitting = [name for name, one in writers().items() if one.host in (None, weights.host)]
        raise ConfigError(
            f"this is a {weights.host} model, which {format.name} cannot hold: "
            f"use --to {' or '.join(fitting)}"
        )
    format.check_target(target)
    _ = weights.layers  # refuses a newer stamp before anything is written
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(target) as draft:
            format.write(weights, draft)
            _refuse_other_things(target, [tuple(entry.name for entry in draft.glob("*"))])
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"{target} could not be written ({error}): nothing is changed") from None
    return host_flags(weights) if format.needs_flags(weights) else []


def write_for_host(weights: Weights, target: Path) -> None:
    """Write a model in its host's own format.

    Args:
        weights: the model.
        target: the file or folder, which is replaced if it exists.
    """
    _write(weights, target, _writer_named(weights.host))


def convert_checkpoint(
    source: Name,
    target: Name,
    to: str | None = None,
    *,
    options: Options | None = None,
    overwrite: bool = False,
    serving_files: Mapping[str, bytes] | None = None,
) -> list[str]:
    """Write a checkpoint's weights in another format, one tensor at a time.

    Args:
        source: a checkpoint of any registered format, a folder of several (for its latest), or the
            name of a model on the Hugging Face Hub.
        target: the file or folder to write. It appears whole or not at all.
        to: safetensors, fairseq, megatron, transformers, or a format that was added. By default a
            name that ends in .safetensors gets the first, .pt the second, and any other the third.
        options: the layers' options by path, where the source (Tutel's or DeepSpeed's) lacks them.
        overwrite: whether an existing target is replaced.
        serving_files: by name, the tokenizer's files and generation_config.json, for a Megatron
            model that carries no tokenizer.

    Returns:
        The flags with which the target's host builds the model, if it needs any.

    Raises:
        ConfigError: the source is damaged, or the target cannot hold its model.
    """
    found, target = find(local_copy(source)), Path(target).expanduser()
    _check_target([found], target, overwrite)
    format = _writer_named(to) if to else _writer_by_suffix(target)
    if not to and not format.suffix and format is found.format:
        names = [name for name, one in writers().items() if one.host == format.host]
        raise ConfigError(f"say what to make of it: add --to {', or --to '.join(names[::-1])}")
    weights = read_verified(found, parsed(options or {}))
    return _write(_carrying(weights, serving_files or {}), target, format)


def _carrying(weights: Weights, serving_files: Mapping[str, bytes]) -> Weights:
    carried = weights.settings.get(megatron.SOURCE_FILES, {})
    has_own = any("tokenizer" in name for name in carried)
    if has_own or not (serving_files and weights.settings and weights.host == megatron.HOST):
        return weights
    files = {megatron.SOURCE_FILES: pack(serving_files) | carried}
    return dataclasses.replace(weights, settings=weights.settings | files)


def upcycle_checkpoint(
    source: Name,
    target: Name,
    options: Options,
    *,
    every: int = 1,
    seed: int = 1,
    overwrite: bool = False,
) -> list[str]:
    """Turn a host's dense checkpoint into an MoE one whose experts start from the dense weights.

    Args:
        source: a dense checkpoint of fairseq, Megatron or transformers, a folder of several, or the
            name of a model on the Hugging Face Hub. One of transformers becomes Megatron's.
        target: written in the host's format, or as one file if its name ends in .safetensors.
        options: the MoE layers' options by path; `num_experts` at least.
        every: layer i gets experts when `(i + 1) % every == 0`.
        seed: draws the routers.
        overwrite: whether an existing target is replaced.

    Returns:
        The flags with which the host builds the new model.
    """
    found, target = find(local_copy(source)), Path(target).expanduser()
    _check_target([found], target, overwrite)
    weights = upcycled(read_verified(found), parsed(options), every, seed)
    format = _writer_by_suffix(target)
    if format.host is not None:
        format = _writer_named(weights.host)
    return _write(weights, target, format)


def average_checkpoints(
    sources: Sequence[Name], target: Name, *, overwrite: bool = False
) -> list[str]:
    """Write the mean of several checkpoints of one model, one tensor at a time.

    Weights and balancing biases are averaged. Stamps, attention layouts, counters and the host's
    settings are those of the checkpoint with the highest step, or else of the last one given.

    Args:
        sources: checkpoints of one host, or of plain PyTorch. A folder stands for its latest.
        target: one file if its name ends in .safetensors. Otherwise it has the sources' format;
            for plain PyTorch, a name that ends in .pt, .pth or .bin gets a state dict.
        overwrite: whether an existing target is replaced.

    Returns:
        The flags with which the target's host builds the model, if it needs any.

    Raises:
        ConfigError: a source is damaged, or they are not the same model. It names the difference.
    """
    names = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    found, target = [find(name) for name in names], Path(target).expanduser()
    if len(found) < 2 and not any(one.path == Path(names[0]).expanduser() for one in found):
        raise ConfigError("name each checkpoint to average: a run's folder stands for one alone")
    _check_target(found, target, overwrite)
    weights = averaged([(one.path, read_verified(one)) for one in found])
    return _write(weights, target, _writer_of_average(found[-1].format, weights.host, target))


def _writer_of_average(source: Format, host: str, target: Path) -> Format:
    if (by_suffix := _writer_by_suffix(target)).host is None:
        return by_suffix
    if host != PLAIN_PYTORCH:
        return source if source.host and source.name in writers() else _writer_named(host)
    if target.suffix not in (".pt", ".pth", ".bin"):
        raise ConfigError(
            f"{target} names no format: end it in .safetensors, which load_checkpoint reads, "
            "or in .pt for torch.load"
        )
    return StateDictTarget()
