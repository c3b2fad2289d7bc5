"""A folder of `torch.distributed.checkpoint`.

We read it ourselves, because torch's reader runs any code that `.metadata` names. We write it
ourselves, because torch's writer needs all tensors in memory at once.
"""

import functools
import math
import pickle
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moe_layers.checkpoint.files import torch_save
from moe_layers.checkpoint.files.damage import DamagedError, require_size
from moe_layers.checkpoint.files.memory import compact
from moe_layers.checkpoint.files.pickles import RestrictedUnpickler
from moe_layers.checkpoint.files.torch_save import Archive
from moe_layers.checkpoint.lazy import LazyTensor, assembled


class Contents(NamedTuple):
    """What a folder holds, by key."""

    tensors: dict[str, LazyTensor]
    objects: dict[str, Archive]
    archives: list[Archive]  # of both


def read(folder: Path) -> Contents:
    """Open a distributed checkpoint.

    Args:
        folder: the one that holds `.metadata`.

    Returns:
        Its tensors, each put together from its chunks, and its other objects.

    Raises:
        DamagedError: a file is missing or truncated.
    """
    require_size(index := folder / ".metadata", 1)
    try:
        with index.open("rb") as file:
            described = RestrictedUnpickler(file).load().state
        places = defaultdict[str, dict[Any, Archive]](dict)
        for where, storage in described["storage_data"].items():
            key, place = where.state, storage.state
            places[key["fqn"]][key.get("offset")] = Archive(
                folder / Path(place["relative_path"]).name, place["offset"], place["length"]
            )
        tensors, objects = {}, {}
        for name, entry in described["state_dict_metadata"].items():
            if entry.state:
                tensors[name] = _tensor(name, entry.state, places[name])
            else:
                objects[name] = places[name][None]
    except Exception as error:  # a corrupt pickle can raise nearly anything
        raise DamagedError(f"{index} is truncated or corrupt ({error})") from None
    archives = [archive for of_key in places.values() for archive in of_key.values()]
    ends = defaultdict[Path, int](int)
    for path, start, length in archives:
        ends[path] = max(ends[path], start + (length or 0))
    for path, end in sorted(ends.items()):
        require_size(path, end)
    return Contents(tensors, objects, archives)


def _tensor(name: str, entry: dict[str, Any], places: dict[Any, Archive]) -> LazyTensor:
    properties = entry["properties"].state
    dtype = properties[0] if isinstance(properties, tuple) else properties["dtype"]
    chunks = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry["chunks"]]
    # The buckets of Megatron's distributed optimizer have gaps.
    if "optimizer." not in name and sum(math.prod(s) for _, s in chunks) < math.prod(entry["size"]):
        raise ValueError(f"it lists only a part of {name}")

    def fetch(archive: Archive, shape: Any, box: Any) -> torch.Tensor:
        values: torch.Tensor = torch_save.read(archive).read().reshape(shape)[box]
        return values

    return assembled(
        entry["size"],
        (
            (corner, LazyTensor(shape, dtype, functools.partial(fetch, places[corner], shape)))
            for corner, shape in chunks
        ),
    )


def write(
    folder: Path, tensors: Mapping[str, tuple[LazyTensor, int]], objects: Mapping[str, Any]
) -> None:
    """Write a distributed checkpoint, with one chunk in memory at a time.

    Args:
        folder: an existing folder.
        tensors: by key, each with the number of its leading dimensions that are cut into chunks of
            one row.
        objects: by key, all that is not a tensor.
    """
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    entries: dict[str, Any] = {}
    places = {}
    with (folder / (name := "__0_0.distcp")).open("wb") as file:

        def store(key: str, corner: Sequence[int] | None, value: Any) -> None:
            start = file.tell()
            torch.save(value, file)
            places[dcp.MetadataIndex(key, corner)] = _StorageInfo(name, start, file.tell() - start)

        for key, (tensor, cut) in tensors.items():
            sizes, chunks = torch.Size((1,) * cut + tensor.shape[cut:]), []
            for leading in torch.ones(tensor.shape[:cut]).nonzero().tolist():
                corner = torch.Size(leading + [0] * (len(sizes) - cut))
                piece = functools.reduce(LazyTensor.at, leading, tensor)
                store(key, corner, compact(piece).view(sizes))
                chunks.append(dcp.ChunkStorageMetadata(corner, sizes))
            properties = dcp.TensorProperties(tensor.dtype)
            entries[key] = dcp.TensorStorageMetadata(properties, torch.Size(tensor.shape), chunks)
        for key, value in objects.items():
            store(key, None, value)
            entries[key] = dcp.BytesStorageMetadata()
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, storage_data=places)))
