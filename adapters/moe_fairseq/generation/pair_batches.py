"""Held-out data in batches of one language pair each. fairseq's batches mix the pairs."""

from typing import Any

import numpy as np
from fairseq.data import ConcatDataset

PAIR = "language_pair"  # in an example and in a batch: the index of its dataset


class PairBatches(ConcatDataset):
    """The datasets of all pairs, one after the other."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        pair, at = self._get_dataset_and_sample_index(index)
        return {**self.datasets[pair][at], PAIR: pair}

    def collater(self, samples: list[dict[str, Any]], **options: Any) -> dict[str, Any]:
        """A batch of `samples`, which are of one pair."""
        if not samples:
            return {}
        pair = samples[0][PAIR]
        return {**self.datasets[pair].collater(samples, **options), PAIR: pair}

    def batch_by_size(self, indices: Any, **limits: Any) -> list[Any]:
        """fairseq's batches for each pair's `indices`."""
        pairs = np.searchsorted(self.cumulative_sizes, indices, side="right")
        stock = super().batch_by_size
        return [one for pair in np.unique(pairs) for one in stock(indices[pairs == pair], **limits)]
