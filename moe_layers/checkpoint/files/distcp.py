"""A folder of `torch.distributed.checkpoint`, whose own reader unpickles `.metadata` freely."""

import functools
import math
import pickle
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moe_layers.checkpoint.files import raw, torch_save
from moe_layers.checkpoint.files.pickles import RestrictedUnpickler
from moe_layers.checkpoint.files.raw import DamagedError
from moe_layers.checkpoint.files.torch_save import Archive
from moe_layers.checkpoint.lazy import Lazy, assembled


class Contents(NamedTuple):
    tensors: dict[str, Lazy]
    objects: dict[str, Archive]
    archives: list[Archive]  # of both


def read(folder: Path) -> Contents:
    raw.require_size(index := folder / ".metadata", 1)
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
        raw.require_size(path, end)
    return Contents(tensors, objects, archives)


def _tensor(name: str, entry: dict[str, Any], places: dict[Any, Archive]) -> Lazy:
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
            (corner, Lazy(shape, dtype, functools.partial(fetch, places[corner], shape)))
            for corner, shape in chunks
        ),
    )


def write(
    folder: Path, tensors: Mapping[str, tuple[Lazy, int]], objects: Mapping[str, Any]
) -> None:
    """Each tensor comes with the number of leading dimensions that are cut into single rows."""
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
                piece = functools.reduce(Lazy.at, leading, tensor)
                store(key, corner, raw.compact(piece).view(sizes))
                chunks.append(dcp.ChunkStorageMetadata(corner, sizes))
            properties = dcp.TensorProperties(tensor.dtype)
            entries[key] = dcp.TensorStorageMetadata(properties, torch.Size(tensor.shape), chunks)
        for key, value in objects.items():
            store(key, None, value)
            entries[key] = dcp.BytesStorageMetadata()
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, storage_data=places)))
