"""What every launch needs to know about the device."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
from torch import Tensor

from moe_layers.kernels.select import BackendError

INTERPRETED = bool(triton.knobs.runtime.interpret)


def require(device: torch.device) -> None:
    if device.type != "cuda" and not INTERPRETED:
        raise BackendError(
            f"it runs on CUDA, and the layer is on {device}: use backend='auto', "
            "or set TRITON_INTERPRET=1 to run the kernels slowly on the CPU"
        )


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, whichever one holds the tensors."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def dot_precision(dtype: torch.dtype) -> str:
    """Triton would default to TF32; we follow torch's own setting."""
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "ieee" if dtype == torch.float32 and not allowed else "tf32"
