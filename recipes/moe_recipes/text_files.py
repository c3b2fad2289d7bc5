"""Read text as people save it, a block at a time."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from moe_layers.options import ConfigError

_BLOCK = 1 << 16
# UTF-32's marks begin like UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_PACKED: dict[bytes, Any] = {b"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, b"\xfd7zXZ": lzma}
_OTHER_FORMATS = {b"PAR1\x15": "Parquet", b"PK\x03\x04": "ZIP", b"\x28\xb5\x2f\xfd": "Zstandard"}

Progress = Callable[[int], Any]  # is told how many more bytes of a file have been read


def _blocks(path: Path, progress: Progress) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw:
            start, done = raw.peek(16), 0
            for name in (name for mark, name in _OTHER_FORMATS.items() if start.startswith(mark)):
                raise ConfigError(f"it is a {name} file: unpack it to text or JSON Lines")
            packer = next((one for mark, one in _PACKED.items() if re.match(mark, start)), None)
            file = packer.open(raw) if packer else raw
            while block := file.read(_BLOCK):
                progress(raw.tell() - done)
                done = raw.tell()
                yield block
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        raise ConfigError(f"it is damaged or cut short ({error}): copy it again") from None
    except OSError as error:
        raise ConfigError(f"it cannot be read ({error.strerror or error}): check it") from None


def text_blocks(path: Path, progress: Progress = int) -> Iterator[str]:
    """UTF-8, or what a byte-order mark says; any line ending becomes a line feed."""
    blocks = _blocks(path, progress)
    block = next(blocks, b"")
    encoding = next((name for mark, name in _MARKS.items() if block.startswith(mark)), "utf-8")
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, first = 1, True
    while block:
        following = next(blocks, b"")
        try:
            text = newlines.decode(decoder.decode(block, not following), not following)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            line += newlines.decode(before, True).count("\n")
            raise ConfigError(
                f"line {line} is not {encoding.upper()}: save the file as UTF-8"
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise ConfigError(f"line {line} holds a zero byte: save the file as plain UTF-8 text")
        yield text.lstrip("\ufeff") if first else text
        block, line, first = following, line + text.count("\n"), False


def read_text(path: Path, most: int) -> str:
    text = ""
    for block in text_blocks(path):
        if len(text := text + block) > most:
            raise ConfigError(f"it is too large: the limit is {most} characters")
    return text


def lines_of(blocks: Iterable[str]) -> Iterator[str]:
    """Files that were joined keep a byte-order mark where each began."""
    begun: list[str] = []
    for block in blocks:
        *ends, rest = block.split("\n")
        for end in ends:
            yield "".join([*begun, end]).lstrip("\ufeff")
            begun = []
        begun.append(rest)
    if last := "".join(begun):
        yield last.lstrip("\ufeff")
