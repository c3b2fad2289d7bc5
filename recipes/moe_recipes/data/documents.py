"""Where documents end in a stream of tokens, for hosts that store them apart."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

Tokens = np.ndarray[Any, Any]


class DocumentEnds:
    """The places, counted in tokens, at which the documents of one stream end."""

    def __init__(self) -> None:
        self._ahead: collections.deque[int] = collections.deque()
        self._passed = 0

    def __bool__(self) -> bool:
        return bool(self._ahead)

    def add(self, place: int) -> None:
        """Note an end, before the tokens up to `place` reach `marked`."""
        self._ahead.append(place)

    def repeat(self, length: int, copies: int) -> None:
        """Note that the whole stream, of `length` tokens, comes `copies` times."""
        if ends := [*self._ahead]:
            starts = range(0, length * copies, length)
            self._ahead = collections.deque(at + end for at in starts for end in (*ends, length))

    def whole_documents(self, total: int, wanted: int, most: int) -> int:
        """Return the length of the stream's last whole documents that comes nearest to `wanted`.

        If none lies between half of it and its double, or `most`, it is `wanted` itself.
        """
        lengths = (total - end for end in self._ahead)
        near = [one for one in lengths if max(wanted / 2, 2) <= one <= min(2 * wanted, most)]
        return min(near, key=lambda one: abs(one - wanted), default=wanted)

    def marked(self, runs: Iterable[Tokens]) -> Iterator[Tokens]:
        """Yield the stream's next `runs`, with an empty array after each document."""
        for run in runs:
            start, done = self._passed, 0
            self._passed += len(run)
            while self._ahead and self._ahead[0] <= self._passed:
                if (cut := self._ahead.popleft() - start) > done:
                    yield run[done:cut]
                yield run[:0]
                done = cut
            if done < len(run):
                yield run[done:]
