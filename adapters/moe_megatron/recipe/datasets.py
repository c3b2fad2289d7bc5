"""Tokens in Megatron's indexed datasets."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from moe_megatron.pretrain.indexed import count_held_out, open_dataset
from moe_recipes.data.corpus import Tokens

_LONGEST = 1 << 30  # a sequence's length is an int32


def write_text(runs: Iterable[Tokens], prefix: Path, vocab_size: int) -> None:
    """`Host.write_text`: write `prefix.bin` and `prefix.idx`. An empty run ends a document."""
    dtype = np.uint16 if vocab_size <= 1 << 16 else np.int32
    builder, total = IndexedDatasetBuilder(f"{prefix}.bin", dtype), 0
    nothing = np.empty(0, dtype)
    for run in itertools.chain(runs, [nothing]):
        builder.data_file.write(run.astype(dtype).tobytes())
        total += len(run)
        if total and not len(run):
            lengths = [min(_LONGEST, total - start) for start in range(0, total, _LONGEST)]
            builder.add_document(nothing, lengths)
            total = 0
    builder.finalize(f"{prefix}.idx")


def count_tokens(prefix: Path, holds_out: bool) -> int:
    """An indexed dataset's tokens, without the last documents if training `holds_out` those."""
    dataset = open_dataset(prefix)
    documents = len(dataset) - (count_held_out(dataset) if holds_out else 0)
    return int(dataset.sequence_lengths[:documents].sum(dtype=np.int64))


def read_text(prefix: Path, only_held_out: bool = False) -> Iterator[Tokens]:
    """Yield each sequence of an indexed dataset, or only those that training holds out."""
    dataset = open_dataset(prefix)
    first = len(dataset) - count_held_out(dataset) if only_held_out else 0
    for index in range(first, len(dataset)):
        yield np.array(dataset[index], np.int64)
