"""`--moe-blend`: the folders of `fairseq-train A:B` as corpora with weights, in one fixed order."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from fairseq import utils
from fairseq.data import ConcatDataset, Dictionary, iterators
from fairseq.tasks.language_modeling import LanguageModelingTask
from torch.utils.data import DataLoader, Dataset

from moe_fairseq.config import flags
from moe_layers.options import ConfigError
from moe_layers.training.blend import BlendOrder

_ENDLESS = 10**15  # batches. Each corpus has epochs of its own, so the blend is one long epoch.


def weights_of(cfg: Any) -> dict[str, float]:
    """The corpora's weights by name, from fairseq's whole config. Empty without a blend."""
    if (given := flags.read(cfg.model, "moe_blend")) is None:
        return {}
    folders, pairs = utils.split_paths(cfg.task.data), str(given).split(",")
    try:
        weights = {name: float(weight) for name, weight in (pair.split("=") for pair in pairs)}
    except ValueError:
        weights = {}
    if not len(weights) == len(pairs) == len(folders) or not all(
        0 < weight < math.inf for weight in weights.values()
    ):
        raise ConfigError(
            f"--moe-blend {given} is not allowed: give each of the {len(folders)} data folders "
            "its own name and a weight above 0, as in `WEB:BOOKS --moe-blend web=0.7,books=0.3`"
        )
    return weights


def refusals_of(cfg: Any) -> Iterator[str]:
    """What a blend cannot honour, in fairseq's whole config."""
    if not weights_of(cfg):
        return
    reasons = {
        "--max-tokens": (cfg.dataset.max_tokens, "a batch is so many sequences: use --batch-size"),
        "--max-epoch": (cfg.optimization.max_epoch, "a blend has no epochs: use --max-update"),
        "--curriculum": (cfg.dataset.curriculum, "the blend fixes the order: leave it out"),
    }
    for flag, (refused, reason) in reasons.items():
        if refused:
            yield f"{flag} cannot be used with --moe-blend: {reason}"


def _each_corpus(task: Any, split: str, count: int, combine: bool) -> list[Any]:
    found = []
    for at in range(count):
        task.load_dataset(split, epoch=at + 1, combine=combine)  # it takes a folder for each epoch
        found.append(task.dataset(split))
    return found


class _Samples(Dataset[Any]):
    """Item p is sample number p of the run."""

    def __init__(self, corpora: list[Any], sizes: list[int], order: BlendOrder, seed: int) -> None:
        self._corpora, self._sizes, self._order, self._seed = corpora, sizes, order, seed
        self._shuffled: dict[int, tuple[int, Any]] = {}

    def __getitem__(self, position: int) -> Any:
        corpus, before = self._order[position]
        epoch, at = divmod(before, self._sizes[corpus])
        if self._shuffled.get(corpus, (None,))[0] != epoch:
            # Of numpy's generators, only this one gives the same numbers in every version.
            source = np.random.RandomState([self._seed, corpus, epoch])
            self._shuffled[corpus] = epoch, source.permutation(self._sizes[corpus])
        return self._corpora[corpus][int(self._shuffled[corpus][1][at])]


class _Batches(iterators.EpochBatchIterator):
    """The ranks take the batches in turn. A resume goes straight to its place."""

    def _get_iterator_for_epoch(self, *_: Any, offset: int = 0, **__: Any) -> Any:
        size, ranks = len(self.frozen_batches[0]), self.num_shards
        starts = range((offset * ranks + self.shard_id) * size, 2**63, ranks * size)
        loader = DataLoader(
            self.dataset,
            batch_sampler=([*range(start, start + size)] for start in starts),
            collate_fn=self.collate_fn,
            num_workers=self.num_workers,
        )
        return iterators.CountingIterator(loader, start=offset, total=_ENDLESS)


def _require_one_dictionary(task: Any, folders: list[str]) -> None:
    for folder in folders[1:]:
        if Dictionary.load(str(Path(folder, "dict.txt"))).symbols != task.dictionary.symbols:
            raise ConfigError(
                f"--moe-blend: {folder} has another dictionary than {folders[0]}: "
                "preprocess all corpora with the same --srcdict"
            )


def batches_of(cfg: Any, task: Any, rank: int, ranks: int) -> Any:
    """Load the corpora. fairseq's own validation then reads the held-out data of them all.

    Args:
        cfg: fairseq's whole config.
        task: The run's.
        rank: Which share of the batches this rank reads.
        ranks: The number of shares.

    Returns:
        What `Trainer.get_train_iterator` does.
    """
    if not isinstance(task, LanguageModelingTask):
        raise ConfigError("--moe-blend needs --task language_modeling: leave it out")
    weights, length = weights_of(cfg), cfg.task.tokens_per_sample
    _require_one_dictionary(task, utils.split_paths(cfg.task.data))
    for split in cfg.dataset.valid_subset.split(","):
        task.datasets[split] = ConcatDataset(_each_corpus(task, split, len(weights), False))
    corpora = _each_corpus(task, cfg.dataset.train_subset, len(weights), True)
    # Text that is cut at any token ends in a shorter sequence, which would make a step smaller.
    is_cut = str(cfg.task.sample_break_mode) == "none"
    sizes = [len(one) - int(is_cut and one.sizes[-1] < length) for one in corpora]
    for name in (name for name, size in zip(weights, sizes, strict=True) if not size):
        raise ConfigError(
            f"--moe-blend: {name} is shorter than --tokens-per-sample ({length}): leave it out"
        )
    samples = _Samples(corpora, sizes, BlendOrder([*weights.values()]), cfg.common.seed)
    return _Batches(
        samples, corpora[0].collater, [range(cfg.dataset.batch_size)],
        num_shards=ranks, shard_id=rank, num_workers=cfg.dataset.num_workers,
    )  # fmt: skip
