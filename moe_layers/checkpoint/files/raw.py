"""Bytes in files."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_layers.checkpoint.lazy import Box, Lazy, shape_of
from moe_layers.options import ConfigError


class DamagedError(ConfigError):
    """A file of a checkpoint is missing, cut short or corrupt."""


def size_of_file(path: Path) -> int:
    if not path.is_file():
        raise DamagedError(f"{path} is missing")
    return path.stat().st_size


def require_size(path: Path, needed: int) -> None:
    if (size := size_of_file(path)) < needed:
        raise DamagedError(f"{path} is truncated: it has {size} of {needed} bytes")


def bytes_of(tensor: Tensor) -> Any:
    """The memory of a contiguous CPU tensor, without numpy. The caller keeps the tensor alive."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return torch.empty(tuple(shape), device="meta").stride()


def stored(
    path: Path, start: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> Lazy:
    """It is read, not mapped, so that what has been used leaves the process's memory."""

    def fetch(box: Box) -> Tensor:
        sizes = shape_of(box)
        if 0 in sizes:
            return torch.empty(sizes, dtype=dtype)
        first = sum(cut.start * step for cut, step in zip(box, strides, strict=True))
        span = 1 + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
        numbers = torch.empty(span, dtype=dtype)
        with path.open("rb") as file:
            file.seek(start + first * dtype.itemsize)
            if file.readinto(bytes_of(numbers)) != numbers.nbytes:
                raise DamagedError(f"{path} is truncated")
        return numbers.as_strided(sizes, strides)

    return Lazy(tuple(shape), dtype, fetch)


def compact(lazy: Lazy) -> Tensor:
    """All of it, in a storage that holds nothing else."""
    tensor = lazy.read()
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
