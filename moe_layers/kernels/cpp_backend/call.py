"""Pass tensors and numbers to a C function."""

import ctypes
import struct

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


def address(tensor: Tensor) -> int:
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError(
            f"a tensor of shape {[*tensor.shape]} has had its storage freed: "
            "gather sharded or offloaded weights before the layer's forward and backward passes"
        )
    return tensor.data_ptr()


def _field(value: Tensor | float | None) -> float:
    if isinstance(value, Tensor):
        if not (value.is_cpu and value.is_contiguous()):
            raise BackendError("the C++ kernels take contiguous CPU tensors alone")
        return address(value)
    return 0 if value is None else value


def call(library: str, function: str, *arguments: Tensor | float | None) -> None:
    """Call `int function(const Arguments*)`, whose struct has these 8-byte fields in order."""
    fields = [_field(argument) for argument in arguments]
    kinds = "".join(["d" if isinstance(field, float) else "q" for field in fields])
    block = (ctypes.c_int64 * len(fields)).from_buffer_copy(struct.pack(kinds, *fields))
    if getattr(load_library(library), function)(block):
        raise MemoryError(f"{function} could not allocate its scratch buffers")
