"""Where a batch's documents and queries lie, on the host."""

import bisect
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

Result = TypeVar("Result")
_REMEMBERED = 64  # a pipeline has several batches under way


class _Reading(NamedTuple):
    result: Any
    values: Any  # a copy of a mask that has a batch's size, or None
    reader: Callable[[], object] | None


_readings: dict[tuple[Any, ...], _Reading] = {}


def _is_free_to_compare(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dim() <= 2


def _still_holds(known: _Reading, tensor: Tensor, reader: object) -> bool:
    """A broadcast, or NumPy, writes to a tensor without a trace in its version."""
    if _is_free_to_compare(tensor):
        return torch.equal(known.values, tensor)
    first = known.reader and known.reader()
    if reader is None or first is None or first is reader:
        return False
    if known.values is not None:  # reading this would make the host wait
        same = (known.values == tensor).all()
        torch._assert_async(same, "a mask was overwritten between two layers: pass a new tensor")
    return True


def once_per_batch(
    tensor: Tensor, purpose: Hashable, read: Callable[[], Result], reader: object = None
) -> Result:
    """`read()`, unless it has run for this purpose on these values.

    Every layer gets the same masks, and reading one waits for the GPU. So the first layer to ask,
    which is a `reader`, reads at each of its calls, and the others take its result.
    """
    if torch.compiler.is_compiling():
        return read()
    view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    version = None if tensor.is_inference() else tensor._version
    # The weak reference keeps a later storage from taking this one's identity.
    key = (StorageWeakRef(tensor.untyped_storage()), view, version, purpose)
    known = _readings.pop(key, None)
    if known is None or not _still_holds(known, tensor, reader):
        with torch.inference_mode(False):
            values = tensor.clone() if tensor.dim() <= 2 else None
            known = _Reading(read(), values, None if reader is None else weakref.ref(reader))
    _readings[key] = known
    for age, old in enumerate(reversed([*_readings])):
        if age >= _REMEMBERED or old[0].expired():
            _readings.pop(old, None)
    found: Result = known.result
    return found


def ids_on_host(ids: Tensor | None, reader: object = None) -> Tensor | None:
    """A copy of `document_ids` that never changes. A compiled graph leaves that to the ops."""
    if ids is None or torch.compiler.is_compiling():
        return ids
    return once_per_batch(ids, "copy", lambda: ids.to("cpu", copy=True), reader)


def _read_starts(ids: Tensor) -> tuple[tuple[int, ...], ...]:
    ids = ids.cpu()
    changes = ids[:, 1:] != ids[:, :-1]
    return tuple((0, *(row.nonzero()[:, 0] + 1).tolist()) for row in changes)


class Piece(NamedTuple):
    """The queries that one span has in one document."""

    batch: int
    document_start: int
    document_end: int
    start: int
    end: int
    shift: int  # a query's position, less its index
    number: int  # among the pieces of its document


class Sequences(NamedTuple):
    """A batch, as a key for what is planned from it. Positions are those of the keys."""

    keys: int
    spans: tuple[tuple[int, int], ...]  # the queries' positions, in rising ranges
    starts: tuple[tuple[int, ...], ...]  # of each sequence's documents

    @staticmethod
    def of(
        q: Tensor, k: Tensor, spans: list[int] | None, document_ids: Tensor | None
    ) -> "Sequences":
        """`spans` is flat. Without any, the queries are the last of the keys' tokens."""
        keys = k.shape[2]
        bounds = spans or [keys - q.shape[2], keys]
        ranges = tuple(zip(bounds[::2], bounds[1::2], strict=True))
        if document_ids is None:
            return Sequences(keys, ranges, ((0,),) * len(q))
        starts = once_per_batch(document_ids, "starts", lambda: _read_starts(document_ids))
        return Sequences(keys, ranges, starts)

    @property
    def queries(self) -> int:
        return sum(end - start for start, end in self.spans)

    def documents(self, batch: int) -> Iterator[tuple[int, int]]:
        return itertools.pairwise((*self.starts[batch], self.keys))

    def longest(self) -> int:
        """The most tokens in a document."""
        every = itertools.chain.from_iterable(map(self.documents, range(len(self.starts))))
        return max((end - start for start, end in every), default=0)

    def pieces(self) -> Iterator[Piece]:
        for batch, starts in enumerate(self.starts):
            bounds, counts, done = (*starts, self.keys), [0] * len(starts), 0
            for start, end in self.spans:
                first, last = (
                    bisect.bisect_right(starts, start) - 1,
                    bisect.bisect_left(starts, end),
                )
                for at in range(first, last) if start < end else ():
                    low, high = bounds[at : at + 2]
                    inside = max(start, low), min(end, high)
                    yield Piece(batch, low, high, *inside, start - done, counts[at])
                    counts[at] += 1
                done += end - start
