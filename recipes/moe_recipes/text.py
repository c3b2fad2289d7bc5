"""Read text as people save it, and make a corpus of its bytes."""

import codecs
import hashlib
from pathlib import Path
from typing import NamedTuple

from moe_layers.options import ConfigError
from moe_recipes.schema import Recipe

# UTF-32's marks begin like UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.05, 1 << 20


def read_text(path: Path) -> str:
    """UTF-8, or what a byte-order mark says; any line ending becomes a line feed."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"it cannot be read ({error.strerror}): check the path") from None
    encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ConfigError(
            f"line {line} is not {encoding.upper()}: save the file as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"line {line} holds a zero byte: save the file as plain UTF-8 text")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


class Corpus(NamedTuple):
    """Each byte is a token."""

    train: bytes
    valid: bytes

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.train + self.valid).hexdigest()[:16]


def load_corpus(recipe: Recipe) -> Corpus:
    content = _source(recipe.data.text).encode()
    # A short text is repeated, so that a step finds a whole batch.
    batch = recipe.data.sequence_length * recipe.train.micro_batch * recipe.train.micro_batches
    content *= -(-2 * (batch + 1) // len(content))
    held_out = min(int(len(content) * _HELD_OUT_SHARE) + 1, _MAX_HELD_OUT)
    return Corpus(content[:-held_out], content[-held_out:])


def _source(name: str | None) -> str:
    if name is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[topic] for topic in sorted(topics))
    try:
        text = read_text(Path(name).expanduser())
        if not text.strip():
            raise ConfigError("it is empty: give a file with text in it")
    except ConfigError as error:
        raise ConfigError(f"data.text={name}: {error}") from None
    return text
