"""Microbatches from Megatron's `GPTDataset`, in an order that only the seed decides."""

import argparse
import functools
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from torch.utils.data import default_collate

from moe_layers.options import ConfigError
from moe_layers.training.blend import BlendOrder
from moe_layers.training.documents import documents_in
from moe_megatron.pretrain.arguments import Corpus
from moe_megatron.pretrain.indexed import count_held_out, open_dataset

Batch = dict[str, torch.Tensor]


def _own_positions(tensor: torch.Tensor) -> torch.Tensor:
    """A context-parallel rank has an early and a late chunk, so that all have equal work."""
    if (ranks := parallel_state.get_context_parallel_world_size()) == 1:
        return tensor
    chunks, rank = tensor.chunk(2 * ranks, 1), parallel_state.get_context_parallel_rank()
    return torch.cat([chunks[rank], chunks[-1 - rank]], 1)


def _refuse_unknown_token(largest: int, path: str, args: argparse.Namespace) -> None:
    """Under tensor parallelism Megatron would silently embed it as zeros."""
    if largest >= args.vocab_size:
        raise ConfigError(
            f"{path} holds the token {largest}: "
            "raise --vocab-size (in a recipe, model.vocab_size) above that"
        )


def _for_this_rank(batch: Batch, args: argparse.Namespace) -> Batch:
    """Every context rank gets the "documents" of the whole sequence, as it gets its keys."""
    whole = {}
    if args.mask_documents_at is not None:
        documents, positions = documents_in(batch["tokens"], args.mask_documents_at)
        batch, whole = batch | {"position_ids": positions}, {"documents": documents}
    own = {name: _own_positions(tensor) for name, tensor in batch.items()}
    return {name: tensor.cuda() for name, tensor in (own | whole).items()}


def _drop_cut_indices(cache: Path) -> None:
    """Megatron writes them in place, and would take one that a kill cut short for whole."""
    for file in cache.glob("*-GPTDataset-*_index.npy"):
        try:
            np.load(file, mmap_mode="r")
        except (EOFError, ValueError):
            file.unlink()


class _Epochs:
    """One corpus's samples, without end. Each epoch is shuffled anew."""

    def __init__(self, args: argparse.Namespace, path: str, holds_out: bool) -> None:
        self._args, self._path = args, path
        documents = open_dataset(path)
        held_out = count_held_out(documents) if holds_out else 0
        # Megatron names its cached indices by these, and not by the data.
        identity = {"size": args.vocab_size, "lengths": zlib.crc32(documents.sequence_lengths)}
        # The tokens are numbers already; the dataset only asks which of them ends a document.
        tokenizer = SimpleNamespace(vocab_size=args.vocab_size, eod=-2, unique_identifiers=identity)
        config = GPTDatasetConfig(
            random_seed=args.seed,
            sequence_length=args.seq_length,
            blend=([path], None),
            split=f"{len(documents) - held_out},{held_out},0" if held_out else "1,0,0",
            path_to_cache=args.data_cache_path,
            tokenizer=tokenizer,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
        )
        # One epoch. Asking for the run's length would make the order depend on --train-iters.
        sizes = [None, None, None]
        self._samples = BlendedMegatronDatasetBuilder(
            GPTDataset, sizes, lambda: True, config
        ).build()[0]
        if not len(self._samples):
            raise ConfigError(f"{path} is shorter than one sequence: use more data")
        self._order = functools.lru_cache(2)(self._shuffle)

    def _shuffle(self, epoch: int) -> Any:
        return np.random.default_rng([self._args.seed, epoch]).permutation(len(self._samples))

    def __getitem__(self, position: int) -> Any:
        epoch, place = divmod(position, len(self._samples))
        sample = self._samples[int(self._order(epoch)[place])]
        _refuse_unknown_token(int(sample["labels"].max()), self._path, self._args)
        return sample


class Batches:
    """The training data that `args` name. `per_rank` is a rank's microbatches in a step."""

    def __init__(self, args: argparse.Namespace) -> None:
        ranks = parallel_state.get_data_parallel_world_size()
        self.per_rank, left_over = divmod(args.global_batch_size, args.micro_batch_size * ranks)
        if left_over or not self.per_rank:
            raise ConfigError(
                f"--global-batch-size {args.global_batch_size} is not allowed: use a multiple of "
                f"--micro-batch-size x data-parallel ranks ({args.micro_batch_size * ranks})"
            )
        self._args, self._ranks = args, ranks
        if args.data_cache_path and dist.get_rank() == 0:  # the others wait while it builds
            _drop_cut_indices(Path(args.data_cache_path))
        self._blend = BlendOrder([one.weight for one in args.corpus]) if args.corpus else None
        self._corpora = [
            _Epochs(args, one.prefix, not one.held_out) for one in args.corpus or ()
        ] or [_Epochs(args, args.data_path, args.hold_out)]

    def _sample(self, position: int) -> Any:
        corpus, place = self._blend[position] if self._blend else (0, position)
        return self._corpora[corpus][place]

    def of_step(self, step: int) -> Iterator[Batch]:
        """This rank's microbatches of `step`, from 1. Their tensors are [micro batch, sequence]."""
        size, rank = self._args.micro_batch_size, parallel_state.get_data_parallel_rank()
        for number in range(rank, self.per_rank * self._ranks, self._ranks):
            first = (step - 1) * self._args.global_batch_size + number * size
            batch = default_collate([self._sample(first + index) for index in range(size)])
            yield _for_this_rank(batch, self._args)


class HeldOut:
    """The held-out data of `corpus`, or the only one that `args` name, cut as by `moe-layers eval`.

    Each token but the first is a target once. `per_rank` is a rank's microbatches: the same on all,
    and a multiple of the pipeline's stages. Padding fills them, and is masked.
    """

    def __init__(self, args: argparse.Namespace, corpus: Corpus | None = None) -> None:
        self._args = args
        self.corpus = corpus = corpus or Corpus("", 1, args.data_path, args.valid_data_path)
        documents = open_dataset(path := corpus.held_out or corpus.prefix)
        first = 0 if corpus.held_out else len(documents) - count_held_out(documents)
        self._tokens = np.concatenate([documents[at] for at in range(first, len(documents))])
        if len(self._tokens) < 2:
            raise ConfigError(f"{path} holds out too little: give more (in a recipe, data.valid)")
        _refuse_unknown_token(int(self._tokens.max()), path, args)
        self._shape = args.micro_batch_size, args.seq_length
        self._ranks = parallel_state.get_data_parallel_world_size()
        stages = parallel_state.get_pipeline_model_parallel_world_size()
        at_once = math.prod(self._shape) * self._ranks * stages
        self.per_rank = -(-(len(self._tokens) - 1) // at_once) * stages

    def __iter__(self) -> Iterator[Batch]:
        size, rank = math.prod(self._shape), parallel_state.get_data_parallel_rank()
        for number in range(rank, self.per_rank * self._ranks, self._ranks):
            own = torch.from_numpy(self._tokens[number * size :][: size + 1].astype(np.int64))
            padded = F.pad(own, (0, size + 1 - len(own)))
            batch = {
                "tokens": padded[:-1],
                "labels": padded[1:],
                "loss_mask": (torch.arange(size) < len(own) - 1).float(),
                "position_ids": torch.arange(size) % self._shape[1],
            }
            yield _for_this_rank({k: v.view(self._shape) for k, v in batch.items()}, self._args)
