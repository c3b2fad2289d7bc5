"""Megatron's indexed datasets, and the documents at their end that `--hold-out` leaves out."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset

from moe_layers.options import ConfigError

# A resumed run must train on the same documents, so these never change.
HELD_OUT_SHARE, MOST_HELD_OUT_TOKENS = 0.05, 1 << 20


def open_dataset(prefix: Path | str) -> Any:
    """The `IndexedDataset` in `prefix`.bin and .idx, or a `ConfigError` if they are none."""
    try:
        return IndexedDataset(str(prefix))
    except (AssertionError, ValueError, OSError, struct.error) as error:
        raise ConfigError(
            f"{prefix}.idx and .bin are no indexed dataset ({error}): "
            "make them with Megatron's preprocess_data.py"
        ) from None


def count_held_out(dataset: Any) -> int:
    """How many of the last documents of `dataset` make up the held-out share. One at least."""
    lengths = dataset.sequence_lengths
    if len(lengths) < 2:
        raise ConfigError(
            f"{dataset.path_prefix} is one document, so none can be held out: "
            "give another prefix as data.valid"
        )
    wanted = min(HELD_OUT_SHARE * lengths.sum(dtype=np.int64), MOST_HELD_OUT_TOKENS)
    from_the_end = lengths[:0:-1][:MOST_HELD_OUT_TOKENS].cumsum(dtype=np.int64)
    return max(int((from_the_end <= wanted).sum()), 1)
