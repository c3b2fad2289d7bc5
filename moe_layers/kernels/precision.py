"""Which dtype a step computes in."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of matmuls if autocast is on for this device."""
    # torch 2.11 cannot compile the second question.
    available = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    if available and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    # Like torch's own matmuls, fp64 is exempt from autocast.
    return x.dtype if x.dtype == torch.float64 else autocast_dtype(x.device) or x.dtype


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if autocast_dtype(device) is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)
