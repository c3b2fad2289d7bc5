"""Tensors that are read, or worked out, only when they are used. Conversions stream by them."""

import ctypes
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Box = tuple[slice, ...]  # a start and a stop in every dimension
_LARGE = 1 << 22


def full_box(shape: Sequence[int], index: Sequence[slice] = ()) -> Box:
    cuts = [*index, *[slice(None)] * (len(shape) - len(index))]
    return tuple(slice(*cut.indices(size)[:2]) for cut, size in zip(cuts, shape, strict=True))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(cut.stop - cut.start for cut in box)


@dataclass(frozen=True, eq=False)
class Lazy:
    shape: tuple[int, ...]
    dtype: torch.dtype
    fetch: Callable[[Box], Tensor]

    @staticmethod
    def of(tensor: Tensor) -> "Lazy":
        return Lazy(tuple(tensor.shape), tensor.dtype, lambda box: tensor.detach()[box].cpu())

    def read(self, index: Sequence[slice] = ()) -> Tensor:
        return self.fetch(full_box(self.shape, index))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def at(self, row: int) -> "Lazy":
        first = slice(row, row + 1)
        return Lazy(self.shape[1:], self.dtype, lambda box: self.fetch((first, *box))[0])

    def rows(self, start: int, stop: int) -> "Lazy":
        def fetch(box: Box) -> Tensor:
            return self.fetch((slice(start + box[0].start, start + box[0].stop), *box[1:]))

        return Lazy((stop - start, *self.shape[1:]), self.dtype, fetch)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Lazy":
        return derived(function, self)


def derived(function: Callable[..., Tensor], *inputs: Lazy) -> Lazy:
    like = function(*(torch.empty(one.shape, dtype=one.dtype, device="meta") for one in inputs))
    return Lazy(
        tuple(like.shape), like.dtype, lambda box: function(*(one.read() for one in inputs))[box]
    )


def assembled(shape: Sequence[int], pieces: Iterable[tuple[Sequence[int], Lazy]]) -> Lazy:
    """From pieces with their first corners. Only those that a read touches are loaded."""
    placed = list(pieces)
    dtype = placed[0][1].dtype

    def fetch(box: Box) -> Tensor:
        result = torch.empty(shape_of(box), dtype=dtype)
        for corner, piece in placed:
            common = [
                (max(cut.start, at), min(cut.stop, at + size))
                for cut, at, size in zip(box, corner, piece.shape, strict=True)
            ]
            if all(start < stop for start, stop in common):
                here = _shifted(common, [cut.start for cut in box])
                result[here] = piece.fetch(_shifted(common, corner))
        if result.nbytes >= _LARGE:
            _return_freed_memory()
        return result

    return Lazy(tuple(shape), dtype, fetch)


def _return_freed_memory() -> None:
    """glibc would keep the pieces' memory, in fragments that add up over a checkpoint."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _shifted(ranges: list[tuple[int, int]], origin: Sequence[int]) -> Box:
    return tuple(slice(a - at, b - at) for (a, b), at in zip(ranges, origin, strict=True))


def concatenated(parts: Sequence[Lazy], dim: int = 0) -> Lazy:
    shape, pieces = [*parts[0].shape], []
    shape[dim] = 0
    for part in parts:
        pieces.append(([shape[dim] * (axis == dim) for axis in range(len(shape))], part))
        shape[dim] += part.shape[dim]
    return assembled(shape, pieces)


def stacked(parts: Sequence[Lazy]) -> Lazy:
    def with_axis(part: Lazy) -> Lazy:
        return Lazy((1, *part.shape), part.dtype, lambda box: part.fetch(box[1:])[None])

    return concatenated([with_axis(part) for part in parts])
