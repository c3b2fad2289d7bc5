"""What every launch needs to know about the device."""

import contextlib
import contextvars
import functools
from collections.abc import Callable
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


def is_aligned(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def aligned(tensor: Any) -> Any:
    """The tensor (or None), copied unless it is contiguous and starts on 16 bytes.

    For any other start, Triton would compile a slower binary, which no self-check has run.
    """
    if tensor is None or is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def with_descriptors(device: torch.device, launch: Callable[[], None]) -> None:
    """Give a launch memory for its TMA descriptors, and leave the caller's allocator as it is."""
    context = contextvars.copy_context()
    context.run(
        triton.set_allocator, lambda size, *_: torch.empty(size, dtype=torch.int8, device=device)
    )
    context.run(launch)


def multiprocessors(device: torch.device) -> int:
    """Without a GPU, a number that makes the programs of a persistent kernel loop."""
    return (
        torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "cuda"
        else 3
    )


def architecture() -> int:
    """Of the current device, such as 90. 0 where it is no NVIDIA GPU."""
    return 0 if INTERPRETED else _architecture(triton.runtime.driver.active.get_current_device())


@functools.cache
def _architecture(device: int) -> int:
    found = triton.runtime.driver.active.get_current_target().arch
    return found if isinstance(found, int) else 0


def card_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_initialized() else "none"


def dot_precision(dtype: torch.dtype) -> str:
    """Triton would default to TF32; we follow torch's own setting."""
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "ieee" if dtype == torch.float32 and not allowed else "tf32"
