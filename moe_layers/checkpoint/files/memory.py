"""Keep the memory of reading and writing a file near that of one tensor."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from moe_layers.checkpoint.files.damage import DamagedError, require_size
from moe_layers.checkpoint.lazy import Box, LazyTensor

Handle = TypeVar("Handle")
_REMAPS_PER_FILE = 128
_FEWEST_BYTES_PER_MAP = 1 << 20


class MappedFile(Generic[Handle]):
    """A file that a library maps into memory.

    Each page that is read stays in the process until the map is closed. So the file is mapped anew
    whenever 1/128 of it has been read. Doing so for every tensor would parse its index too often.

    Args:
        path: the file.
        open_: maps it.
    """

    def __init__(self, path: Path, open_: Callable[[], Handle]) -> None:
        self._path, self._open, self._version = path, open_, _version(path)
        self._budget = max(path.stat().st_size // _REMAPS_PER_FILE, _FEWEST_BYTES_PER_MAP)
        self._handle: Handle | None = None
        self._bytes_read = 0

    def tensor(
        self, shape: Sequence[int], dtype: torch.dtype, view: Callable[[Handle, Box], Tensor]
    ) -> LazyTensor:
        """Describe one of the file's tensors.

        Args:
            shape: its shape.
            dtype: its dtype.
            view: takes a box of it out of what `open_` returned.

        Returns:
            The tensor, which is not read yet.
        """

        def fetch(box: Box) -> Tensor:
            if self._handle is None:
                if _version(self._path) != self._version:
                    raise DamagedError(f"{self._path} changed while it was being read")
                self._handle, self._bytes_read = self._open(), 0
            values = view(self._handle, box)
            self._bytes_read += values.nbytes
            if self._bytes_read >= self._budget:
                self._handle = None  # the map closes with its last view
            return values

        return LazyTensor(tuple(shape), dtype, fetch)


def _version(path: Path) -> tuple[int, int]:
    return require_size(path), path.stat().st_mtime_ns


def bytes_of(tensor: Tensor) -> Any:
    """View a tensor as a buffer, without numpy, which the core does not depend on.

    Args:
        tensor: contiguous and on the CPU. The caller keeps it alive.

    Returns:
        A writable buffer over its memory.
    """
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def compact(lazy: LazyTensor) -> Tensor:
    """Read a tensor for code that takes its whole storage.

    Args:
        lazy: the tensor.

    Returns:
        All of it, contiguous, in a storage that holds nothing else.
    """
    tensor = lazy.read()
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
