"""Large buffers. Faulting in new pages costs more than any part of a step but the products."""

import contextlib
import ctypes
import functools
import math
import mmap
import weakref
from typing import Any

import torch
from torch import Tensor

MOST_IDLE_BYTES = 256 << 20
_HUGE_PAGE = 2 << 20
# Oldest first. A block comes back on any thread and at any moment, so there can be no lock:
# whoever removes a block from this list owns it.
_idle: list[mmap.mmap] = []


@functools.cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def _with_huge_pages(tensor: Tensor) -> Tensor:
    if tensor.nbytes >= _HUGE_PAGE and (advise := _madvise()):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        advise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


def fresh(like: Tensor) -> Tensor:
    """An ordinary empty tensor."""
    return _with_huge_pages(like.new_empty(like.shape))


def recycled(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor whose memory serves again, once nothing refers to its storage.

    That storage cannot be resized, which hosts do to a layer's input and output.
    """
    shape, dtype = shape or tuple(like.shape), dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if not _HUGE_PAGE <= size <= MOST_IDLE_BYTES or (block := _take(size)) is None:
        return _with_huge_pages(like.new_empty(shape, dtype=dtype))
    lease = memoryview(block)
    weakref.finalize(lease, _give_back, block).atexit = False
    storage = torch.frombuffer(lease, dtype=torch.uint8, count=size).untyped_storage()
    return like.new_empty(0, dtype=dtype).set_(storage, 0, shape)  # type: ignore[call-overload]


def release() -> None:
    """Give all idle memory back to the system."""
    _idle.clear()


def _take(size: int) -> mmap.mmap | None:
    for block in sorted(_idle, key=len):
        if size <= len(block) <= 1.25 * size + _HUGE_PAGE:
            with contextlib.suppress(ValueError):
                _idle.remove(block)
                return block
    try:
        block = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError:
        release()
        return None
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    _idle.append(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, _idle)) > MOST_IDLE_BYTES:
            del _idle[0]
