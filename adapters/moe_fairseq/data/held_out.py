"""The `valid` split in the same batches on any parallel layout, and in `moe-layers eval`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from fairseq import utils
from fairseq.data import TokenBlockDataset, data_utils

SENTENCES = 32  # in a batch of `moe-layers eval`
Batch = Callable[[], dict[str, Any]]  # reads it


def of_text(cfg: Any, task: Any, folder: str) -> list[Batch]:
    """A language model's: one stream, in which each token is predicted once.

    fairseq's own sequences lose the token before them wherever an item of its files begins.

    Args:
        cfg: fairseq's whole config.
        task: The run's.
        folder: One of its data folders.
    """
    symbols, length, limits = task.dictionary, cfg.task.tokens_per_sample, cfg.dataset
    prefix = Path(folder, limits.valid_subset.split(",")[0])
    items = data_utils.load_indexed_dataset(str(prefix), symbols, limits.dataset_impl)
    rows = limits.batch_size_valid or max(limits.max_tokens_valid // length, 1)
    blocks = TokenBlockDataset(items, items.sizes, rows * length, symbols.pad(), symbols.eos())

    def read(block: int, start: int, end: int) -> dict[str, Any]:
        before = blocks[block - 1][-1:] if block else torch.tensor([symbols.eos()])
        tokens = torch.cat([before, blocks[block]])[start : end + 1]
        inputs, targets = (x.view(-1, min(length, end - start)) for x in (tokens[:-1], tokens[1:]))
        return {"net_input": {"src_tokens": inputs}, "target": targets}

    return [
        functools.partial(read, block, start, end)
        for block, size in enumerate(blocks.sizes.tolist())
        for start, end in ((0, size - size % length), (size - size % length, size))
        if start < end
    ]


def of_pairs(cfg: Any, task: Any, model: Any, has_capacity: bool) -> list[Batch]:
    """A translation model's, without the pairs that are too long for it.

    Args:
        cfg: fairseq's whole config.
        task: The run's.
        model: The run's.
        has_capacity: Whether a token's result depends on its batch. If not, a batch is as small
            as in training, and so is sure to fit.
    """
    limits = cfg.dataset
    pairs = task.dataset(limits.valid_subset.split(",")[0])
    with data_utils.numpy_seed(1):  # as `get_batch_iterator`, which would cache its result
        order = pairs.ordered_indices()
    longest = utils.resolve_max_positions(task.max_positions(), model.max_positions())
    batches = pairs.batch_by_size(
        task.filter_indices_by_size(order, pairs, longest, ignore_invalid_inputs=True),
        max_tokens=None if has_capacity else limits.max_tokens_valid,
        max_sentences=SENTENCES if has_capacity else limits.batch_size_valid,
    )

    def read(indices: Any) -> Any:
        return pairs.collater([pairs[index] for index in indices])

    return [functools.partial(read, indices) for indices in batches]
