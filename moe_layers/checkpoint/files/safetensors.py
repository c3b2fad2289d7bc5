"""safetensors files. The library reads them.

We write them ourselves: its writer needs all tensors in memory at once, and we stream them.
"""

import functools
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from moe_layers.checkpoint.files.damage import DamagedError, require_size
from moe_layers.checkpoint.files.memory import MappedFile, bytes_of
from moe_layers.checkpoint.lazy import Box, LazyTensor
from moe_layers.options import ConfigError

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "BOOL": torch.bool, "C64": torch.complex64, "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}  # fmt: skip
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except RuntimeError:
        # Linux refuses torch's private map of a file that is larger than the memory. This back end
        # needs no map, but it reads a whole tensor for each slice.
        return safe_open(path, "pt", backend="pread")


def _view(name: str, file: Any, box: Box) -> torch.Tensor:
    values: torch.Tensor = file.get_slice(name)[box]
    return values


def read(path: Path) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Open a safetensors file.

    Args:
        path: the file.

    Returns:
        Its tensors, and its metadata.

    Raises:
        DamagedError: the file is missing, truncated or of another format.
    """
    require_size(path, 8)
    path.open("rb").close()  # the library would call a file that we may not read missing
    try:
        file = _open(path)
    except SafetensorError as error:
        raise DamagedError(f"{path} is truncated, or no safetensors file ({error})") from None
    mapped, tensors = MappedFile(path, functools.partial(_open, path)), {}
    with file:
        for name in file.offset_keys():
            entry = file.get_slice(name)
            if (code := entry.get_dtype()) not in _DTYPES:
                raise ConfigError(f"{name} is {code} in {path}, which cannot be read: cast it")
            view = functools.partial(_view, name)
            tensors[name] = mapped.tensor(entry.get_shape(), _DTYPES[code], view)
        return tensors, file.metadata() or {}


def write(path: Path, tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> int:
    """Write a safetensors file, with one tensor in memory at a time.

    Args:
        path: the file.
        tensors: by name.
        metadata: stored in the header.

    Returns:
        The file's CRC-32.
    """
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
            file.write(bytes_of(values))
            checksum = zlib.crc32(bytes_of(values), checksum)
            del values
    return checksum
