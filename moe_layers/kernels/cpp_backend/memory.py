"""Large buffers. Faulting in new pages costs more than any part of a step but the matmuls."""

import contextlib
import ctypes
import functools
import math
import mmap
import weakref
from typing import Any

import torch
from torch import Tensor

MOST_KEPT_BYTES = 256 << 20  # beyond the most that was in use at one time
_HUGE_PAGE = 2 << 20
# The blocks last used, oldest first. One is idle once its lease has died, and belongs to the thread
# that removes that lease from here. No finalizer runs then, because it would swallow a Ctrl-C.
_leases: dict[mmap.mmap, weakref.ref[memoryview]] = {}
_most_in_use = 0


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


def fresh(like: Tensor, *shape: int) -> Tensor:
    """An ordinary empty tensor."""
    return _with_huge_pages(like.new_empty(shape or like.shape))


def recycled(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor whose memory serves again, once nothing refers to its storage.

    That storage cannot be resized, which hosts do to a layer's input and output.
    """
    shape, dtype = shape or tuple(like.shape), dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE or (lease := _lease(size)) is None:
        return _with_huge_pages(like.new_empty(shape, dtype=dtype))
    storage = torch.frombuffer(lease, dtype=torch.uint8, count=size).untyped_storage()
    return like.new_empty(0, dtype=dtype).set_(storage, 0, shape)  # type: ignore[call-overload]


def release() -> None:
    """Give all idle memory back to the system."""
    global _most_in_use
    _leases.clear()
    _most_in_use = 0


def _lease(size: int) -> memoryview | None:
    if (block := _idle_block(size) or _new_block(size)) is None:
        return None
    lease = memoryview(block)
    _leases[block] = weakref.ref(lease)
    return lease


def _make_room(size: int) -> None:
    """Forget the oldest idle blocks. A step's gradients, however large, all serve the next step."""
    global _most_in_use
    known = [*_leases.items()]
    idle = [block for block, lease in known if lease() is None]
    held = size + sum(len(block) for block, _ in known)
    _most_in_use = max(_most_in_use, held - sum(map(len, idle)))
    for block in idle:
        if held > _most_in_use + MOST_KEPT_BYTES:
            held -= len(block)
            _leases.pop(block, None)


def _idle_block(size: int) -> mmap.mmap | None:
    for block in sorted([*_leases], key=len):
        last = _leases.get(block)
        idle = last and last() is None and size <= len(block) <= 1.25 * size + _HUGE_PAGE
        if idle and _leases.pop(block, None) is last:
            return block
    return None


def _new_block(size: int) -> mmap.mmap | None:
    _make_room(size)
    try:
        block = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError:
        release()
        return None
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
