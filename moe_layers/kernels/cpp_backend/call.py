"""Pass tensors and numbers to a C function."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from moe_layers.kernels.cpp_backend.build import load_library
from moe_layers.kernels.select import BackendError

# The order of `Dtype` in simd.h.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def require(library: str, device: torch.device) -> None:
    if device.type != "cpu":
        raise BackendError(f"it runs on the CPU, and the layer is on {device}: use backend='auto'")
    load_library(library)


def _field(value: Tensor | float | None) -> tuple[Any, Any]:
    if isinstance(value, Tensor):
        if not (value.is_cpu and value.is_contiguous()):
            raise BackendError("the C++ kernels take contiguous CPU tensors alone")
        return ctypes.c_void_p, value.data_ptr()
    if value is None:
        return ctypes.c_void_p, None
    return (ctypes.c_double if isinstance(value, float) else ctypes.c_int64), value


def call(library: str, function: str, *arguments: Tensor | float | None) -> None:
    """Call `int function(const Arguments*)`, whose struct has these 8-byte fields in order."""
    fields = [_field(argument) for argument in arguments]
    words = b"".join(bytes(kind(value)) for kind, value in fields)
    block = (ctypes.c_int64 * len(fields)).from_buffer_copy(words)
    if getattr(load_library(library), function)(block):
        raise MemoryError(f"{function} could not allocate its scratch buffers")
