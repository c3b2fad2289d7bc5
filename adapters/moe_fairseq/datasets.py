"""Tokens in fairseq's binarised files. The dictionary's symbols are the tokens' numbers."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary, data_utils, indexed_dataset

from moe_recipes.data.corpus import Pair, Tokens, regroup

# fairseq reads a whole item for every sequence that it cuts from it. A sequence that starts with
# an item loses the token before it, which a prime length makes rare.
_ITEM_TOKENS = 4099
_LANGUAGES = ("src", "tgt")


def numbers(size: int) -> Any:
    dictionary = Dictionary()
    for token in range(size - dictionary.nspecial):
        dictionary.add_symbol(str(token))
    return dictionary


def write_text(runs: Iterable[Tokens], prefix: Path, vocab_size: int) -> None:
    dictionary = numbers(vocab_size)
    dictionary.save(str(prefix.with_name("dict.txt")))
    builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", vocab_size)
    for item in regroup(runs, _ITEM_TOKENS):
        builder.add_item(torch.from_numpy(item.astype(np.int64) + dictionary.nspecial))
    builder.finalize(f"{prefix}.idx")


def write_pairs(pairs: Iterable[Pair], prefix: Path, vocab_size: int) -> None:
    dictionary = numbers(vocab_size)
    names = [f"{prefix}.{'-'.join(_LANGUAGES)}.{language}" for language in _LANGUAGES]
    builders = [indexed_dataset.make_builder(f"{name}.bin", "mmap", vocab_size) for name in names]
    for pair in pairs:
        for builder, tokens in zip(builders, pair, strict=True):
            shifted = [token + dictionary.nspecial for token in tokens]
            builder.add_item(torch.tensor([*shifted, dictionary.eos()]))
    for builder, name, language in zip(builders, names, _LANGUAGES, strict=True):
        builder.finalize(f"{name}.idx")
        dictionary.save(str(prefix.with_name(f"dict.{language}.txt")))


def read_text(prefix: Path) -> Iterator[Tokens]:
    """fairseq predicts the first token from an end of sentence."""
    yield np.array([Dictionary().eos()])
    items = data_utils.load_indexed_dataset(str(prefix))
    yield from (items[index].numpy() for index in range(len(items)))
