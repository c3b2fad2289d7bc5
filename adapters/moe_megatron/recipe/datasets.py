"""Tokens in Megatron's indexed datasets."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from moe_layers.options import ConfigError
from moe_recipes.data.corpus import HELD_OUT_SHARE, MOST_HELD_OUT_TOKENS, Tokens

_LONGEST = 1 << 30  # a sequence's length is an int32


def write_text(runs: Iterable[Tokens], prefix: Path, vocab_size: int) -> None:
    dtype = np.uint16 if vocab_size <= 1 << 16 else np.int32
    builder, total = IndexedDatasetBuilder(f"{prefix}.bin", dtype), 0
    for run in runs:
        builder.data_file.write(run.astype(dtype).tobytes())
        total += len(run)
    lengths = [min(_LONGEST, total - start) for start in range(0, total, _LONGEST)]
    builder.add_document(np.empty(0, dtype), lengths)
    builder.finalize(f"{prefix}.idx")


def open_dataset(prefix: Path | str) -> Any:
    try:
        return IndexedDataset(str(prefix))
    except (AssertionError, ValueError, OSError, struct.error) as error:
        raise ConfigError(
            f"{prefix}.idx and .bin are no indexed dataset ({error}): "
            "make them with Megatron's preprocess_data.py"
        ) from None


def count_held_out(dataset: Any) -> int:
    """How many of the last documents make up the held-out share. One at least."""
    lengths = dataset.sequence_lengths
    if len(lengths) < 2:
        raise ConfigError(
            f"{dataset.path_prefix} is one document, so none can be held out: "
            "give another prefix as data.valid"
        )
    wanted = min(HELD_OUT_SHARE * lengths.sum(dtype=np.int64), MOST_HELD_OUT_TOKENS)
    from_the_end = lengths[:0:-1][:MOST_HELD_OUT_TOKENS].cumsum(dtype=np.int64)
    return max(int((from_the_end <= wanted).sum()), 1)


def read_text(prefix: Path, only_held_out: bool = False) -> Iterator[Tokens]:
    dataset = open_dataset(prefix)
    first = len(dataset) - count_held_out(dataset) if only_held_out else 0
    for index in range(first, len(dataset)):
        yield np.array(dataset[index], np.int64)
