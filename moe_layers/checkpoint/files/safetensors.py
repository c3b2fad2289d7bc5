"""The safetensors format. Its own library writes only what is in memory all at once."""

import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch

from moe_layers.checkpoint.files import raw
from moe_layers.checkpoint.files.raw import DamagedError
from moe_layers.checkpoint.lazy import Lazy
from moe_layers.options import ConfigError

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U8": torch.uint8, "BOOL": torch.bool, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
}  # fmt: skip
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000


def read(path: Path) -> tuple[dict[str, Lazy], dict[str, str]]:
    """The tensors and the metadata."""
    raw.require_size(path, 8)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(min(length, _LONGEST_HEADER))
    tensors, end = {}, 0
    try:
        header = json.loads(text)
        metadata = header.pop("__metadata__", None) or {}
        for name, entry in header.items():
            dtype, shape, (start, stop) = (
                _DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"],
            )  # fmt: skip
            if stop - start != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"{name} has the wrong size")
            strides, end = raw.contiguous_strides(shape), max(end, stop)
            tensors[name] = raw.stored(path, 8 + length + start, dtype, shape, strides)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{path} is truncated, or no safetensors file ({error})") from None
    raw.require_size(path, 8 + length + end)
    return tensors, metadata


def write(path: Path, tensors: Mapping[str, Lazy], metadata: Mapping[str, str]) -> int:
    """One tensor at a time. Returns the file's CRC-32."""
    # The widest dtypes go first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _NAMES:
            raise ConfigError(f"{name} is {tensor.dtype}, which safetensors cannot hold: cast it")
        places = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": _NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": places,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(front := len(text).to_bytes(8, "little") + text)
        checksum = zlib.crc32(front)
        for name in (name for name in names if tensors[name].numel):
            values = tensors[name].read().contiguous()
            file.write(raw.bytes_of(values))
            checksum = zlib.crc32(raw.bytes_of(values), checksum)
            del values
    return checksum
