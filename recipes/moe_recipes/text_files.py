"""Open recipes and corpora as text, and name the line at which a file is not text.

A file may be compressed. It is UTF-8 unless a byte-order mark says UTF-16 or UTF-32, and every line
ending becomes a line feed. xopen, `json.detect_encoding` and `TextIOWrapper` do that work. The
signatures here only name a file that is refused, and keep xopen off text that it would refuse.
"""

import codecs
import contextlib
import io
import json
import os
import re
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, cast

from xopen import xopen

from moe_layers.options import ConfigError

_BLOCK = 1 << 16  # characters
_BYTE_ORDER_MARK = "\ufeff"
# A decoding error would not say where it is. This stands in for the bytes: no valid text holds it.
_UNDECODABLE, _ON_ERROR = "\udcff", "moe_recipes.mark"
codecs.register_error(_ON_ERROR, lambda error: (_UNDECODABLE, cast(Any, error).end))
_ONLY_LOOKS_LIKE_BZIP2 = rb"BZh(?!\d1AY&SY)"  # xopen goes by three letters, which text can have
_ZERO_BYTE = "holds a zero byte: save the file as plain UTF-8 text"
_SKIPPABLE_FRAME = rb"[\x50-\x5f]\x2a\x4d\x18"  # pzstd begins with one, which xopen does not know
PARQUET, ARROW = rb"PAR1\x15", rb"ARROW1\0|\xff{4}"
# Formats that are refused by name.
_NOT_TEXT = {
    PARQUET: "a Parquet file, which only a corpus may be, and not in a compressed file: unpack it",
    ARROW: "an Arrow file, which only a corpus may be, and not in a compressed file: unpack it",
    rb"\x89HDF|SQLite format 3\0": "a database: export its text as JSON Lines",
    rb"PK\x03\x04": "a ZIP file (an archive, .xlsx or .docx): unpack it, or save it as text",
    rb"(?s).{257}ustar(\0|  \0)": "a tar archive: unpack it, and give its folder",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "a 7z, RAR or LZ4 archive: unpack it",
    rb"\xd0\xcf\x11\xe0": "an .xls or .doc file: save it as text",
    rb"%PDF-\d\.\d\s+(%|\d+ \d+ obj)": "a PDF file: extract its text, or leave it out",
    rb"\x89PNG": "a PNG image, not text: leave it out",
    rb"\xff\xd8\xff": "a JPEG image, not text: leave it out",
    rb"(?s)GIF8[79]a.{0,7}[\0-\x08]": "a GIF image, not text: leave it out",
    rb"(?s)RIFF....(WAVE|WEBP|AVI )|\0...ftyp|ID3[\2-\4]|(fLaC|OggS)\0": (
        "a sound, image or video file, not text: leave it out"
    ),
    rb"MMIDIDX\0": "the index of binarised data: give it as data.binarized",
    rb"\x93NUMPY|\x80[\2-\5]": "a NumPy or pickle file, not text: leave it out",
}
_SIGNATURE_BYTES = 265

Progress = Callable[[int], Any]  # is told how many more bytes of a file have been read


def text_blocks(path: Path, progress: Progress = int) -> Generator[str, None, None]:
    """Yield the file's text a block at a time, however long its lines are."""
    for number, (block,) in enumerate(_read(path, progress, lambda file: [file.read(_BLOCK)])):
        yield block if number else block.lstrip(_BYTE_ORDER_MARK)


def text_lines(path: Path, progress: Progress = int) -> Iterator[str]:
    """Yield the file's lines without their ends, or the byte-order marks that `cat` leaves."""
    for lines in _read(path, progress, lambda file: file.readlines(_BLOCK)):
        yield from (line.removesuffix("\n").lstrip(_BYTE_ORDER_MARK) for line in lines)


def first_bytes(path: Path) -> bytes:
    """Return enough of the file, as it is stored, to tell its kind."""
    with _explaining_errors(), path.open("rb") as file:
        return file.read(_SIGNATURE_BYTES)


def read_text(path: Path, most: int) -> str:
    """Return the file's text. One of more than `most` characters is refused."""
    text = ""
    for block in text_blocks(path):
        if len(text := text + block) > most:
            raise ConfigError(f"it is too large: the limit is {most} characters")
    return text


def _read(
    path: Path, progress: Progress, read: Callable[[io.TextIOWrapper], list[str]]
) -> Iterator[list[str]]:
    """Yield what `read` gives, up to the file's end."""
    # A descriptor has no name, so xopen goes by the content and not by a suffix.
    with _explaining_errors(), os.fdopen(os.open(path, os.O_RDONLY), "rb") as raw:
        format: Any = "zst" if re.match(_SKIPPABLE_FRAME, raw.peek()) else None
        is_plain = re.match(_ONLY_LOOKS_LIKE_BZIP2, raw.peek())
        content = raw if is_plain else xopen(raw, "rb", threads=0, format=format)
        start, line, done = content.read(_SIGNATURE_BYTES), 1, 0
        content.seek(0)
        with io.TextIOWrapper(content, _encoding_of(start), _ON_ERROR) as file:
            while text := "".join(parts := read(file)):
                _refuse_binary(text, line, file.encoding)
                progress(raw.tell() - done)
                line, done = line + text.count("\n"), raw.tell()
                yield parts


def _encoding_of(start: bytes) -> str:
    for kind in (kind for mark, kind in _NOT_TEXT.items() if re.match(mark, start)):
        raise ConfigError(f"it is {kind}")
    encoding = json.detect_encoding(start)  # the standard library's reader of byte-order marks
    if encoding.endswith(("-le", "-be")):  # no mark: a guess from zero bytes, as token files have
        raise ConfigError(f"line 1 {_ZERO_BYTE}")
    if encoding == "utf-8" and b"\0\0" in start:
        raise ConfigError("it is a binary file with zero bytes, not text: leave it out")
    return encoding


def _refuse_binary(text: str, line: int, encoding: str) -> None:
    """`text` begins at `line`."""
    wrong = f"is not {encoding.removesuffix('-sig').upper()}: save the file as UTF-8"
    for character, fault in ((_UNDECODABLE, wrong), ("\0", _ZERO_BYTE)):
        if (at := text.find(character)) >= 0:
            line += text.count("\n", 0, at)
            raise ConfigError(f"line {line} {fault}")


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # each decompressor has kinds of its own
        if isinstance(error, OSError) and error.strerror:
            raise ConfigError(f"it cannot be read ({error.strerror}): check it") from None
        raise ConfigError(f"it is damaged or cut short ({error}): copy it again") from None
