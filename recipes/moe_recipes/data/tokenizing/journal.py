"""The tokens that have been made so far, in a file from which a stopped run goes on."""

import hashlib
import itertools
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_recipes.data.documents import Tokens

_VERSION = 1  # of the records, and of how files are read and cut into pieces
_HEADER, _CHECKSUM = struct.Struct("<4Q"), struct.Struct("<I")


class Place(NamedTuple):
    """How far the work has come: all files before `file`, and so many `pieces` of that one."""

    file: int = 0
    pieces: int = 0


class Encoded(NamedTuple):
    """The tokens of consecutive pieces of text.

    Attributes:
        place: just after the last piece.
        begins: for each piece, whether it begins a document.
        lengths: for each piece, its number of tokens.
        tokens: those of all pieces.
    """

    place: Place
    begins: Tokens
    lengths: Tokens
    tokens: Tokens


class Journal:
    """Records of `Encoded`, each valid only for the content of all files up to its own.

    So a run that stopped at a bad line keeps the files before it, once that line is mended.

    Args:
        path: need not exist.
        settings: all that decides the tokens, apart from the files.
        files: for each, all that decides its text.
    """

    def __init__(self, path: Path, settings: Any, files: Iterable[Any]) -> None:
        self._path, self._chain = path, 0
        seeds = itertools.accumulate(
            files,
            lambda before, file: hashlib.sha256(repr((before, file)).encode()).digest(),
            initial=repr((_VERSION, settings)).encode(),
        )
        self._seeds = [*seeds][1:]

    def _checksum(self, header: bytes, body: bytes) -> int:
        """It continues that of the record before, so that none can be missing."""
        return zlib.crc32(body, zlib.crc32(header, self._chain))

    def replay(self, dtype: Any) -> Iterator[Encoded]:
        """Yield the valid records, whose tokens have `dtype`, and remove all that follows them."""
        if not self._path.exists():
            return
        with self._path.open("r+b") as file:
            size, valid = os.fstat(file.fileno()).st_size, 0
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                number, pieces, count, length = _HEADER.unpack(header)
                if number >= len(self._seeds) or length > size:
                    break
                seed, body = file.read(len(self._seeds[number])), file.read(length)
                checksum = self._checksum(header, body)
                if (seed, file.read(4)) != (self._seeds[number], _CHECKSUM.pack(checksum)):
                    break
                self._chain, valid = checksum, file.tell()
                yield Encoded(
                    Place(number, pieces),
                    np.frombuffer(body, bool, count),
                    np.frombuffer(body, "<u4", count, offset=count),
                    np.frombuffer(body, dtype, offset=5 * count),
                )
            file.truncate(valid)

    def add(self, encoded: Encoded) -> None:
        """Append a record, once `replay` is exhausted."""
        place, begins, lengths, tokens = encoded
        body = begins.tobytes() + lengths.astype("<u4").tobytes() + tokens.tobytes()
        header = _HEADER.pack(*place, len(begins), len(body))
        self._chain = self._checksum(header, body)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(header + self._seeds[place.file] + body + _CHECKSUM.pack(self._chain))


class Journals(NamedTuple):
    """The `folder` of a corpus's journals, and the `checksums` of its files."""

    folder: Path
    checksums: dict[Path, str]
