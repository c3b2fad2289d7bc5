"""`fairseq-generate` under torchrun, with each rank holding only its own experts.

Every rank runs fairseq's loop over all batches, but searches only its share of them. So rank 0
prints what one process would, in the same order and with one score.
"""

import argparse
import ast
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from fairseq import utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.distributed import utils as distributed_utils
from torch import nn

from moe_fairseq.compat import generating
from moe_fairseq.config import flags
from moe_fairseq.generation.lockstep import in_lockstep, split_layers
from moe_layers.options import ConfigError
from moe_layers.parallel.sizes import check_layout

_FLAGS = " and ".join(map(flags.flag, flags.PARALLEL_SIZES))


def parse(stock_parse: Callable[..., Any], parser: Any) -> argparse.Namespace:
    """fairseq's arguments. Our flags become `--model-overrides`, which reach the saved model."""
    own = argparse.ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)
    for name in flags.PARALLEL_SIZES:
        own.add_argument(flags.flag(name), type=int, default=argparse.SUPPRESS, metavar="N")
    parser.epilog = f"Under torchrun, {_FLAGS} split a model's experts over the ranks."
    sizes, rest = own.parse_known_args()
    args: argparse.Namespace = stock_parse(parser, rest)
    if vars(sizes):
        args.model_overrides = repr(ast.literal_eval(args.model_overrides) | vars(sizes))
    return args


def run(stock_main: Callable[[Any], Any], write_to: Callable[[Any, Any], Any], cfg: Any) -> Any:
    """fairseq-generate's `main`.

    Args:
        stock_main: The stock one.
        write_to: Its inner part, which takes the config and a file for the output.
        cfg: The arguments, or their config.

    Returns:
        fairseq's scorer.
    """
    is_namespace = isinstance(cfg, argparse.Namespace)
    overrides = ast.literal_eval((cfg if is_namespace else cfg.common_eval).model_overrides)
    expert, tensor = (overrides.get(name, 1) for name in flags.PARALLEL_SIZES)
    if (expert, tensor) == (1, 1):
        return stock_main(cfg)
    cfg = convert_namespace_to_omegaconf(cfg) if is_namespace else cfg
    is_ours = not dist.is_initialized()
    if is_ours:
        _join_ranks(cfg)
    try:
        check_layout(expert, tensor, dist.get_world_size())
    except ConfigError as error:
        raise ConfigError(f"{_FLAGS}: {error}") from None
    # fairseq's loop would take these for a share of the data.
    cfg.distributed_training.distributed_world_size = 1
    cfg.distributed_training.distributed_rank = 0
    share = functools.partial(_SharedSearch, cfg, tensor)
    with generating.mapped_checkpoints(), generating.shared_batches(share):
        if dist.get_rank():
            with Path(os.devnull).open("w", encoding="utf-8") as nowhere:
                scorer = write_to(cfg, nowhere)
        else:
            scorer = stock_main(cfg)
    if is_ours:
        dist.destroy_process_group()
    return scorer


def _join_ranks(cfg: Any) -> None:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise ConfigError(
            f"{_FLAGS} need several ranks: start the command with "
            "`torchrun --nproc-per-node N --no-python fairseq-generate`"
        )
    ranks = cfg.distributed_training
    ranks.distributed_init_method = None
    distributed_utils.infer_init_method(ranks)
    if torch.cuda.is_available() and not cfg.common.cpu:
        torch.cuda.set_device(int(ranks.device_id))
    else:
        ranks.distributed_backend = "gloo"
    distributed_utils.distributed_init(cfg)


class _SharedSearch:
    """Stands in for two methods of `task`. The `tensor` ranks of a group share their batches."""

    def __init__(self, cfg: Any, tensor: int, task: Any) -> None:
        self._settings, self._tensor = cfg.generation, tensor
        self._stock_batches, self._stock_step = task.get_batch_iterator, task.inference_step
        self._own: Iterator[Any] = iter(())
        self._ready: dict[tuple[int, ...], Any] = {}

    def get_batch_iterator(self, **options: Any) -> Any:
        """All batches, as asked for. This rank's share of them is kept for `inference_step`."""
        share = {
            "num_shards": dist.get_world_size() // self._tensor,
            "shard_id": dist.get_rank() // self._tensor,
            "disable_iterator_cache": True,
        }
        self._own = self._stock_batches(**options | share).next_epoch_itr(shuffle=False)
        return self._stock_batches(**options)

    def inference_step(self, generator: Any, models: list[Any], sample: Any, **_: Any) -> Any:
        """The hypotheses for `sample`. If no rank has them yet, each searches its next batch."""
        while (key := tuple(sample["id"].tolist())) not in self._ready:
            found: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(found, self._search(generator, models, next(self._own)))
            for results in found[:: self._tensor]:
                self._ready |= results
        return self._ready.pop(key)

    def _search(self, generator: Any, models: list[Any], sample: Any) -> dict[tuple[int, ...], Any]:
        language_model = getattr(generator, "lm_model", None)
        every = nn.ModuleList([*models, *([language_model] if language_model else [])])
        if not split_layers(every):
            raise ConfigError(f"{_FLAGS} found no experts to split in --path: leave them out")
        with in_lockstep(every):
            if not sample:  # the batches have run out
                return {}
            device = next(every.parameters()).device
            sample = utils.apply_to_sample(lambda tensor: tensor.to(device), sample)
            prefix = self._settings.prefix_size
            found = self._stock_step(
                generator,
                models,
                sample,
                prefix_tokens=sample["target"][:, :prefix] if prefix > 0 else None,
                constraints=sample.get("constraints"),
            )
        # Only what is printed travels. The alignment has been read off the attention by now.
        best = [
            [one | {"attention": None} for one in beam[: self._settings.nbest]] for beam in found
        ]
        return {tuple(sample["id"].tolist()): utils.apply_to_sample(torch.Tensor.cpu, best)}


generating.split_generation(parse, run)
