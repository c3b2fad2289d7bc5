"""Tokens in fairseq's binarised files. The dictionary's symbols are the tokens' numbers."""

import contextlib
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from fairseq.data import Dictionary, data_utils, indexed_dataset

from moe_layers.options import ConfigError
from moe_recipes.data.corpus import Pair, Tokens, regroup
from moe_recipes.data.languages import Part
from moe_recipes.data.tokenizers import end_of_document
from moe_recipes.recipe.schema import Recipe

# fairseq reads a whole item for every sequence that it cuts from it. A sequence that starts with
# an item loses the token before it, which a prime length makes rare.
_ITEM_TOKENS = 4099
_INDEX_BLOCK = 1 << 16
_LANGUAGES = ("src", "tgt")


def numbers(size: int) -> Any:
    """Return a dictionary of `size` entries: fairseq's special symbols, then "0", "1" and so on."""
    dictionary = Dictionary()
    for token in range(size - dictionary.nspecial):
        dictionary.add_symbol(str(token))
    return dictionary


def symbols_in(folder: Path) -> list[str]:
    """Return the entries of a language model's dictionary, by their index."""
    try:
        return [*Dictionary.load(str(folder / "dict.txt")).symbols]
    except Exception as error:  # fairseq raises `Exception` itself
        raise ConfigError(f"{folder}/dict.txt cannot be read ({error}): preprocess again") from None


def document_ends(recipe: Recipe, binarized: list[Path]) -> list[int]:
    """Return the dictionary's indices that end a document.

    Args:
        recipe: has `data.mask_documents`.
        binarized: those of its corpora that fairseq has preprocessed, with </s> after each line.
    """
    special, stated = Dictionary(), recipe.data.end_of_document
    if not binarized:
        return [end_of_document(recipe) + special.nspecial]
    symbols = symbols_in(binarized[0])
    lines = [special.eos()] if stated in (None, special.eos_word) else []
    has_text = len(binarized) < len(recipe.corpora)
    # Data that a recipe has prepared has such a dictionary, and no </s>.
    if has_text or (symbols == numbers(len(symbols)).symbols and stated != special.eos_word):
        return [*lines, end_of_document(recipe) + special.nspecial]
    if lines:
        return lines
    if stated not in symbols and recipe.data.tokenizer:
        stated = str(end_of_document(recipe))
    if stated not in symbols:
        raise ConfigError(
            f"data.end_of_document={recipe.data.end_of_document} is not in {binarized[0]}"
            "/dict.txt: use one of its symbols, or null for a document on each line"
        )
    return [symbols.index(str(stated))]


@contextlib.contextmanager
def _writing(prefix: str, vocab_size: int) -> Iterator[Callable[[Any], None]]:
    """Gives a function that adds an item. fairseq's builder would hold the index in memory."""
    dtype = indexed_dataset.best_fitting_int_dtype(vocab_size)
    with (
        Path(f"{prefix}.bin").open("wb") as tokens,
        TemporaryFile(dir=Path(prefix).parent) as sizes,
    ):

        def add(item: Any) -> None:
            tokens.write(np.asarray(item, dtype).tobytes())
            sizes.write(struct.pack("<i", len(item)))

        yield add
        with indexed_dataset.MMapIndexedDataset.Index.writer(f"{prefix}.idx", dtype):
            pass  # the header; there follow the count, each size, and each item's first byte
        with Path(f"{prefix}.idx").open("ab") as index:
            index.write(struct.pack("<Q", sizes.tell() // 4))
            sizes.seek(0)
            shutil.copyfileobj(sizes, index)
            sizes.seek(0)
            start = 0
            while block := sizes.read(_INDEX_BLOCK):
                lengths = np.frombuffer(block, "<i4").astype("<i8") * np.dtype(dtype).itemsize
                index.write((start + lengths.cumsum() - lengths).tobytes())
                start += int(lengths.sum())


def write_text(runs: Iterable[Tokens], prefix: Path, vocab_size: int) -> None:
    """`Host.write_text`: write `prefix.bin` and `prefix.idx`, and `dict.txt` beside them."""
    dictionary = numbers(vocab_size)
    dictionary.save(str(prefix.with_name("dict.txt")))
    with _writing(str(prefix), vocab_size) as add:
        for item in regroup(runs, _ITEM_TOKENS):
            add(item.astype(np.int64) + dictionary.nspecial)


def write_pairs(pairs: Iterable[Pair], prefix: Path, vocab_size: int) -> None:
    """`Host.write_pairs`: write a dataset and a dictionary for each of "src" and "tgt"."""
    dictionary = numbers(vocab_size)
    for language in _LANGUAGES:
        dictionary.save(str(prefix.with_name(f"dict.{language}.txt")))
    _write_sides(pairs, prefix, _LANGUAGES, vocab_size)


def write_languages(parts: Iterable[Part], folder: Path, tags: int, vocab_size: int) -> None:
    """`Host.write_languages`. All share `dict.txt`, to which fairseq appends the `tags` itself."""
    numbers(vocab_size - tags).save(str(folder / "dict.txt"))
    for split, source, target, pairs in parts:
        _write_sides(pairs, folder / split, (source, target), vocab_size)


def _write_sides(
    pairs: Iterable[Pair], prefix: Path, languages: tuple[str, str], vocab_size: int
) -> None:
    dictionary = Dictionary()
    source, target = (f"{prefix}.{'-'.join(languages)}.{language}" for language in languages)
    with _writing(source, vocab_size) as add_source, _writing(target, vocab_size) as add_target:
        for pair in pairs:
            for add, tokens in zip((add_source, add_target), pair, strict=True):
                add([*(token + dictionary.nspecial for token in tokens), dictionary.eos()])


def read_text(prefix: Path) -> Iterator[Tokens]:
    """Yield a dataset's ids, after the end of sentence from which fairseq predicts the first."""
    yield np.array([Dictionary().eos()])
    items = data_utils.load_indexed_dataset(str(prefix))
    yield from (items[index].numpy() for index in range(len(items)))


def count_tokens(prefix: Path) -> int:
    """Return how many tokens a dataset has."""
    # It must keep a name: its `sizes` are unmapped with it.
    items = data_utils.load_indexed_dataset(str(prefix), combine=True)
    return int(items.sizes.sum(dtype=np.int64))
