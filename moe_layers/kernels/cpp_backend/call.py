"""Pass tensors and numbers to a C function."""

import ctypes
import functools
import mmap
import struct
import threading
from typing import Any

import torch
from torch import Tensor

from moe_layers.kernels.cpp_backend.build import load_library
from moe_layers.kernels.select import BackendError

# The order of `Dtype` in simd.h.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_HUGE_PAGE, _MOST_KEPT = 2 << 20, 64 << 20
_kept = threading.local()


def require(library: str, device: torch.device) -> None:
    if device.type != "cpu":
        raise BackendError(f"it runs on the CPU, and the layer is on {device}: use backend='auto'")
    load_library(library)


@functools.cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def fresh(like: Tensor, *shape: int) -> Tensor:
    """An empty tensor. A large one asks for huge pages: faulting small ones in costs more time
    than any other part of a step but the products.
    """
    tensor = like.new_empty(shape or like.shape)
    if tensor.nbytes >= 2 * _HUGE_PAGE and (advise := _madvise()):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        advise(
            ctypes.c_void_p(tensor.data_ptr() + skipped),
            ctypes.c_size_t(length),
            mmap.MADV_HUGEPAGE,
        )
    return tensor


def scratch(name: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Room that lasts until this thread asks for `name` again. All layers share it, and up to a
    size it is kept, because the system would clear new pages for every call.
    """
    needed, kept = rows * columns * dtype.itemsize, vars(_kept).get(name)
    if kept is None or len(kept) < needed:
        kept = fresh(torch.empty(0, dtype=torch.uint8, device="cpu"), needed)
        if needed <= _MOST_KEPT:
            vars(_kept)[name] = kept
    return kept


def _field(value: Tensor | float | None) -> float:
    if isinstance(value, Tensor):
        if not (value.is_cpu and value.is_contiguous()):
            raise BackendError("the C++ kernels take contiguous CPU tensors alone")
        return value.data_ptr()
    return 0 if value is None else value


def call(library: str, function: str, *arguments: Tensor | float | None) -> None:
    """Call `int function(const Arguments*)`, whose struct has these 8-byte fields in order."""
    fields = [_field(argument) for argument in arguments]
    kinds = "".join(["d" if isinstance(field, float) else "q" for field in fields])
    block = (ctypes.c_int64 * len(fields)).from_buffer_copy(struct.pack(kinds, *fields))
    if getattr(load_library(library), function)(block):
        raise MemoryError(f"{function} could not allocate its scratch buffers")
