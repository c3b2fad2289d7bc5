"""Bytes, SentencePiece and Hugging Face tokenizers behind one interface."""

import contextlib
import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from moe_layers.options import ConfigError, suggest
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import Recipe

_PIECE = 1 << 14  # characters
_LAST_WORD_END = re.compile(r".*[^\W\d_](?= [^\W\d_])", re.DOTALL)
_USUAL_ENDS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[SEP]")
_END_FILE = "end_of_document.json"  # what `data.end_of_document` stated: a token's id, or null
# The pieces with which every model of `data.train_tokenizer` begins.
_FIRST_TRAINED = ("<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)))


class Tokenizer(ABC):
    """Text to token ids and back.

    Attributes:
        size: the number of ids.
        between_documents: the tokens that separate two documents.
        end: the token that ends a document and means nothing else, if there is one.
        files: by name, the files from which `open_saved` gives the same tokenizer again.
    """

    size: int
    between_documents: list[int]
    end: int | None = None
    files: dict[str, bytes]

    @abstractmethod
    def encode(self, text: str) -> Sequence[int]:
        """Return the ids of `text`, without any special token."""

    @abstractmethod
    def decode(self, tokens: list[int]) -> str:
        """Return the text of these ids."""

    def piece(self, token: int) -> str:
        """Return the token's name in a dictionary."""
        return str(token)

    def end_documents_with(self, token: int | None) -> None:
        """Put `token`, or nothing, between documents. `files` records it."""
        self.end, self.between_documents = token, [] if token is None else [token]
        self.files[_END_FILE] = json.dumps(token).encode()

    def encode_all(self, texts: list[str]) -> list[Sequence[int]]:
        """Return `encode` of each of `texts`. Other threads may run meanwhile."""
        return [*map(self.encode, texts)]

    def encode_stream(self, blocks: Iterable[str]) -> Iterator[Sequence[int]]:
        """Yield the ids of a document of any length, which comes in `blocks`."""
        return itertools.starmap(self._encode_after, self.cut(blocks))

    def cut(self, blocks: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yield a document in pieces, cut between words so that no token changes.

        Each comes after a context, which is to be encoded with it and whose ids are then dropped.
        """
        rest, context = "", ""
        for block in blocks:
            for start in range(0, len(block), _PIECE):
                rest += block[start : start + _PIECE]
                while len(rest) > _PIECE:
                    word = _LAST_WORD_END.match(rest, 0, _PIECE)
                    cut = word.end() if word else rest.rfind("\n", 1, _PIECE) + 1 or _PIECE
                    yield context, rest[:cut]
                    rest, context = rest[cut:], "a" if word else ""
        yield context, rest

    def _encode_after(self, context: str, text: str) -> Sequence[int]:
        """Some tokenizers treat the start of a text specially."""
        return (
            self.encode(context + text)[len(self.encode(context)) :]
            if context
            else self.encode(text)
        )


class Bytes(Tokenizer):
    """Each byte of the UTF-8 text is a token."""

    def __init__(self) -> None:
        self.size, self.files = 256, {}
        self.end, self.between_documents = 0, [0]  # no text file may hold it

    def encode(self, text: str) -> Sequence[int]:
        return memoryview(text.encode())

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def encode_stream(self, blocks: Iterable[str]) -> Iterator[Sequence[int]]:
        return map(self.encode, blocks)


class SentencePiece(Tokenizer):
    """A SentencePiece model, from its file or that file's content."""

    FILE = "sentencepiece.model"

    def __init__(self, path: Path | bytes) -> None:
        import sentencepiece

        is_content = isinstance(path, bytes)
        self.files = {self.FILE: path if isinstance(path, bytes) else path.read_bytes()}
        self._model = sentencepiece.SentencePieceProcessor(
            **({"model_proto": path} if is_content else {"model_file": str(path)})
        )
        self.size, end = self._model.get_piece_size(), self._model.eos_id()
        self.between_documents = [end] if end >= 0 else self._model.encode("\n")
        self.end = end if end >= 0 else None

    def encode(self, text: str) -> Sequence[int]:
        return list(self._model.encode(text))

    def encode_all(self, texts: list[str]) -> list[Sequence[int]]:
        return list(self._model.encode(texts, num_threads=1))

    def decode(self, tokens: list[int]) -> str:
        return str(self._model.decode(tokens))

    def piece(self, token: int) -> str:
        return str(self._model.id_to_piece(token))


class HuggingFace(Tokenizer):
    """A `tokenizer.json`, with the end token that a `tokenizer_config.json` beside it names."""

    FILE, CONFIG = "tokenizer.json", "tokenizer_config.json"

    def __init__(self, path: Path) -> None:
        import tokenizers

        self._model = tokenizers.Tokenizer.from_file(str(path))
        self._model.no_truncation()
        self._model.no_padding()
        config = path.with_name(self.CONFIG)
        end = json.loads(config.read_bytes()).get("eos_token") if config.is_file() else None
        end = end.get("content") if isinstance(end, dict) else end
        vocabulary = self._model.get_vocab()
        ends = [name for name in (end, *_USUAL_ENDS) if name in vocabulary][:1]
        self.size = max(vocabulary.values()) + 1
        self.between_documents = [vocabulary[name] for name in ends] or list(self.encode("\n"))
        self.end = vocabulary[ends[0]] if ends else None
        self.files = {
            self.FILE: path.read_bytes(),
            self.CONFIG: json.dumps({"eos_token": ends[0] if ends else None}).encode(),
        }

    def encode(self, text: str) -> Sequence[int]:
        return list(self._model.encode(text, add_special_tokens=False).ids)

    def encode_all(self, texts: list[str]) -> list[Sequence[int]]:
        return [one.ids for one in self._model.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: list[int]) -> str:
        return str(self._model.decode(tokens))

    def piece(self, token: int) -> str:
        return str(self._model.id_to_token(token))


def open_saved(folder: Path) -> Tokenizer | None:
    """Return the tokenizer whose files lie in `folder`, or None if there is none."""
    tokenizer = _model_in(folder)
    if (stated := folder / _END_FILE).is_file():
        tokenizer = tokenizer or Bytes()
        tokenizer.end_documents_with(json.loads(stated.read_bytes()))
    return tokenizer


def _model_in(folder: Path) -> Tokenizer | None:
    if (folder / HuggingFace.FILE).is_file():
        return HuggingFace(folder / HuggingFace.FILE)
    for name in (SentencePiece.FILE, "tokenizer.model", "spiece.model"):
        if (folder / name).is_file():
            return SentencePiece(folder / name)
    return None


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    path = Path(hf_hub_download(name, HuggingFace.FILE))
    with contextlib.suppress(EntryNotFoundError):
        hf_hub_download(name, HuggingFace.CONFIG)
    return path


def _open(name: str) -> Tokenizer | None:
    path = expand_home(name)
    if path.is_dir():
        return open_saved(path)
    if path.is_file():
        return HuggingFace(path) if path.suffix == ".json" else SentencePiece(path)
    is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)
    if is_hub_name and path.suffix not in (".json", ".model", ".spm"):
        return HuggingFace(_download(name))
    return None


def open_tokenizer(name: str | None) -> Tokenizer:
    """Return the tokenizer for a value of `data.tokenizer`: None, "bytes", a path or a Hub name."""
    if name in (None, "bytes"):
        return Bytes()
    remedy = "use bytes, a SentencePiece .model, a tokenizer.json, or a Hugging Face model's name"
    try:
        tokenizer = _open(str(name))
    except ModuleNotFoundError:
        raise
    except Exception as error:  # each library has its own kinds, and one raises Exception itself
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"data.tokenizer={name} cannot be loaded ({reason}): {remedy}") from None
    if tokenizer is None:
        raise ConfigError(f"data.tokenizer={name} names no tokenizer's file: {remedy}")
    return tokenizer


def is_binarized(recipe: Recipe) -> bool:
    """Return whether all of the recipe's data is tokens already."""
    return all(one.data.binarized for one in [c.recipe for c in recipe.corpora] or [recipe])


def _stated_number(stated: str, size: int | None) -> int | None:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", stated):
        return None
    if not 0 <= (number := int(stated)) < (size or 2**63):
        raise ConfigError(
            f"data.end_of_document={stated} is out of range: use a number from 0"
            + (f" to {size - 1}" if size else "")
        )
    return number


def _stated_token(stated: str, tokenizer: Tokenizer) -> int:
    if (number := _stated_number(stated, tokenizer.size)) is not None:
        return number
    if stated in (pieces := [*map(tokenizer.piece, range(tokenizer.size))]):
        return pieces.index(stated)
    if len(tokens := [*tokenizer.encode(stated)]) == 1 and tokenizer.decode(tokens) == stated:
        return tokens[0]
    near = suggest(stated, [piece for piece in pieces if piece.startswith(("<", "["))])
    raise ConfigError(
        f"data.end_of_document={stated!r} is not one token of the tokenizer: give a token's text "
        f"or number, or none{f'; {near}' * near.endswith('?')}"
    )


def _stated_without_tokenizer(stated: str, recipe: Recipe) -> int:
    pieces = recipe.data.train_tokenizer
    if (number := _stated_number(stated, pieces or recipe.model.vocab_size)) is not None:
        return number
    if pieces and stated in _FIRST_TRAINED:
        return _FIRST_TRAINED.index(stated)
    raise ConfigError(
        f"data.end_of_document={stated!r} is no token that "
        + (
            "data.train_tokenizer is sure to make: use </s>, <s>, or a byte such as <0x0A>"
            if pieces
            else "binarised data has without data.tokenizer: give its number"
        )
    )


def with_stated_end(tokenizer: Tokenizer, recipe: Recipe) -> Tokenizer:
    """Return the recipe's `tokenizer`, which now ends documents as `data.end_of_document` says."""
    stated = recipe.data.end_of_document
    if stated and (recipe.data.tokenizer or not is_binarized(recipe)):
        tokenizer.end_documents_with(None if stated == "none" else _stated_token(stated, tokenizer))
    return tokenizer


def end_of_document(recipe: Recipe) -> int:
    """Return the tokenizer's id that ends a document. No corpus is read, and no tokenizer trained.

    With binarised data and no tokenizer, it is the number that `data.end_of_document` states.
    """
    data, stated = recipe.data, recipe.data.end_of_document
    if stated == "none":
        end = None
    elif data.train_tokenizer:
        end = _stated_without_tokenizer(stated or "</s>", recipe)
    elif is_binarized(recipe) and not data.tokenizer:
        end = _stated_without_tokenizer(stated, recipe) if stated else None
    else:
        end = with_stated_end(open_tokenizer(data.tokenizer), recipe).end
    if end is None:
        raise ConfigError(
            "data.mask_documents needs the token that ends a document, and none is known: set "
            "data.end_of_document to its number or, with a tokenizer, to its text"
        )
    return end
