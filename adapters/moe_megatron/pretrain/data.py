"""Microbatches from Megatron's `GPTDataset`, in an order that only the seed decides."""

import argparse
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from torch.utils.data import default_collate

from moe_layers.options import ConfigError
from moe_megatron.pretrain.indexed import count_held_out, open_dataset


def _own_positions(tensor: torch.Tensor) -> torch.Tensor:
    """A context-parallel rank has an early and a late chunk, so that all have equal work."""
    if (ranks := parallel_state.get_context_parallel_world_size()) == 1:
        return tensor
    chunks, rank = tensor.chunk(2 * ranks, 1), parallel_state.get_context_parallel_rank()
    return torch.cat([chunks[rank], chunks[-1 - rank]], 1)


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
        documents = open_dataset(args.data_path)
        held_out = count_held_out(documents) if args.hold_out else 0
        # The tokens are numbers already; the dataset only asks which of them ends a document.
        tokenizer = SimpleNamespace(
            vocab_size=args.vocab_size, eod=-2, unique_identifiers={"size": args.vocab_size}
        )
        config = GPTDatasetConfig(
            random_seed=args.seed,
            sequence_length=args.seq_length,
            blend=([args.data_path], None),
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
            raise ConfigError(f"{args.data_path} is shorter than one sequence: use more data")
        self._order = functools.lru_cache(2)(self._shuffle)

    def _shuffle(self, epoch: int) -> Any:
        return np.random.default_rng([self._args.seed, epoch]).permutation(len(self._samples))

    def _sample(self, position: int) -> Any:
        epoch, place = divmod(position, len(self._samples))
        sample = self._samples[int(self._order(epoch)[place])]
        if (largest := int(sample["labels"].max())) >= self._args.vocab_size:
            # Under tensor parallelism Megatron would silently embed it as zeros.
            raise ConfigError(
                f"{self._args.data_path} holds the token {largest}: "
                "raise --vocab-size (in a recipe, model.vocab_size) above that"
            )
        return sample

    def of_step(self, step: int) -> Iterator[dict[str, torch.Tensor]]:
        """This rank's microbatches of `step`, from 1. Their tensors are [micro batch, sequence]."""
        size, rank = self._args.micro_batch_size, parallel_state.get_data_parallel_rank()
        for number in range(rank, self.per_rank * self._ranks, self._ranks):
            first = (step - 1) * self._args.global_batch_size + number * size
            batch = default_collate([self._sample(first + index) for index in range(size)])
            yield {name: _own_positions(tensor).cuda() for name, tensor in batch.items()}
