"""Tensors that are read or computed only when they are used, so that conversions stream."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Box = tuple[slice, ...]  # a start and a stop in every dimension
_LARGE = 1 << 22


def full_box(shape: Sequence[int], index: Sequence[slice] = ()) -> Box:
    """Complete an index.

    Args:
        shape: a tensor's shape.
        index: slices of its first dimensions, without steps.

    Returns:
        A slice with a start and a stop for every dimension.
    """
    cuts = [*index, *[slice(None)] * (len(shape) - len(index))]
    return tuple(slice(*cut.indices(size)[:2]) for cut, size in zip(cuts, shape, strict=True))


def shape_of(box: Box) -> tuple[int, ...]:
    """Measure a box.

    Args:
        box: a slice with a start and a stop for every dimension.

    Returns:
        Its shape.
    """
    return tuple(cut.stop - cut.start for cut in box)


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor's shape and dtype, and a way to get any slice of its values.

    Attributes:
        shape: that of the whole tensor.
        dtype: its dtype.
        fetch: given a slice for each dimension, none empty, returns those values on the CPU. They
            may be a view of the source, and must not be changed.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    fetch: Callable[[Box], Tensor]

    @staticmethod
    def of(tensor: Tensor) -> "LazyTensor":
        """Wrap a tensor that is in memory.

        Args:
            tensor: on any device.

        Returns:
            A lazy tensor that copies to the CPU only what is read.
        """
        return LazyTensor(tuple(tensor.shape), tensor.dtype, lambda box: tensor.detach()[box].cpu())

    def read(self, index: Sequence[slice] = ()) -> Tensor:
        """Get the values.

        Args:
            index: slices of the first dimensions; by default everything.

        Returns:
            A CPU tensor, which must not be changed.
        """
        if 0 in shape_of(box := full_box(self.shape, index)):
            return torch.empty(shape_of(box), dtype=self.dtype)
        # Writers copy the bytes, which do not show a view's pending conjugation or sign.
        return self.fetch(box).resolve_conj().resolve_neg()

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        return self.numel * self.dtype.itemsize

    def at(self, row: int) -> "LazyTensor":
        """Select one row.

        Args:
            row: an index into dimension 0.

        Returns:
            `tensor[row]`, lazily.
        """
        first = slice(row, row + 1)
        return LazyTensor(self.shape[1:], self.dtype, lambda box: self.fetch((first, *box))[0])

    def rows(self, start: int, stop: int) -> "LazyTensor":
        """Select consecutive rows.

        Args:
            start: the first.
            stop: one past the last.

        Returns:
            `tensor[start:stop]`, lazily.
        """

        def fetch(box: Box) -> Tensor:
            return self.fetch((slice(start + box[0].start, start + box[0].stop), *box[1:]))

        return LazyTensor((stop - start, *self.shape[1:]), self.dtype, fetch)

    def map(self, function: Callable[[Tensor], Tensor]) -> "LazyTensor":
        """Apply a function, as `derived` does.

        Args:
            function: takes the whole tensor.

        Returns:
            Its result, lazily.
        """
        return derived(function, self)


@dataclass(frozen=True)
class UnreadableTensor:
    """A sparse or quantized tensor in a file, or a DTensor. It is refused by name if it is used."""

    kind: str


def derived(function: Callable[..., Tensor], *inputs: LazyTensor) -> LazyTensor:
    """Compute a tensor from others. Each read of it reads all of the inputs.

    Args:
        function: takes the inputs as tensors. It must work on the meta device too.
        inputs: its arguments.

    Returns:
        Its result, lazily.
    """
    like = function(*(torch.empty(one.shape, dtype=one.dtype, device="meta") for one in inputs))
    return LazyTensor(
        tuple(like.shape), like.dtype, lambda box: function(*(one.read() for one in inputs))[box]
    )


def assembled(
    shape: Sequence[int], pieces: Iterable[tuple[Sequence[int], LazyTensor]]
) -> LazyTensor:
    """Put a tensor together from pieces. A read loads only those that it touches.

    Args:
        shape: that of the whole tensor.
        pieces: each with the index of its first element in the whole.

    Returns:
        The whole tensor, lazily.
    """
    placed = list(pieces)
    dtype = functools.reduce(torch.promote_types, {piece.dtype for _, piece in placed})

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

    return LazyTensor(tuple(shape), dtype, fetch)


def _return_freed_memory() -> None:
    """glibc would keep the pieces' memory, in fragments that add up over a checkpoint."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _shifted(ranges: list[tuple[int, int]], origin: Sequence[int]) -> Box:
    return tuple(slice(a - at, b - at) for (a, b), at in zip(ranges, origin, strict=True))


def concatenated(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    """Join tensors, as `torch.cat` does.

    Args:
        parts: equal in shape but for `dim`.
        dim: a dimension, counted from 0.

    Returns:
        The joined tensor, lazily.
    """
    shape, pieces = [*parts[0].shape], []
    shape[dim] = 0
    for part in parts:
        pieces.append(([shape[dim] * (axis == dim) for axis in range(len(shape))], part))
        shape[dim] += part.shape[dim]
    return assembled(shape, pieces)


def stacked(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Stack tensors, as `torch.stack` does.

    Args:
        parts: equal in shape.

    Returns:
        A tensor of shape [len(parts), ...], lazily.
    """

    def with_axis(part: LazyTensor) -> LazyTensor:
        return LazyTensor((1, *part.shape), part.dtype, lambda box: part.fetch(box[1:])[None])

    return concatenated([with_axis(part) for part in parts])
