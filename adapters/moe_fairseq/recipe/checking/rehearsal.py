"""The start of a fairseq run, without its data or its ranks: the model lies on the meta device."""

import argparse
import copy
import math
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from fairseq import models, options
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.data import Dictionary
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from moe_fairseq.compat import hooks
from moe_fairseq.config import branch_flags, flags
from moe_fairseq.model.architectures import moe_layers_of
from moe_fairseq.training import refusals
from moe_layers.options import ConfigError
from moe_layers.parallel.sizes import check_layout
from moe_recipes.hosts import Verdict
from moe_recipes.hosts.commands import flag_groups

# Building a model would read these.
_FILES = ("encoder_embed_path", "decoder_embed_path", "load_pretrained_encoder_from")


class _LargeDictionary(Dictionary):
    """Large enough for any cut-off of an adaptive softmax."""

    def __len__(self) -> int:
        return 1 << 22


def _fail(message: str) -> NoReturn:
    raise ConfigError(message)


def parse(words: list[str]) -> tuple[argparse.Namespace, list[str], list[str]]:
    """The arguments of `fairseq-train`, the words that are left over, and all its flags."""
    parser = options.get_training_parser()
    parser.error = _fail
    parser.print_help = lambda *_: _fail("it only asks for help")
    with hooks.literals_only():
        args, rest = options.parse_args_and_arch(parser, words, parse_known=True)
    return args, rest, [flag for action in parser._actions for flag in action.option_strings]


def refuse_branch_flags(verdict: Verdict, rest: list[str]) -> list[str]:
    """Add those of the unparsed words that change the result to `verdict`. Returns the others."""
    reasons, unparsed = branch_flags.reasons_in(branch_flags.REFUSED), []
    for first, *values in flag_groups(rest):
        flag, *values = [*first.split("=", 1), *values]
        if flag not in reasons:
            unparsed += [flag, *values]
        elif not values or values[0].strip("0."):
            verdict.refused.append(flag)
            verdict.refusals.append(f"{flag} cannot be used: {reasons[flag]}")
    return unparsed


def _model(args: argparse.Namespace) -> tuple[Any, torch.nn.Module]:
    alone = dict.fromkeys(flags.PARALLEL_SIZES, 1) | dict.fromkeys(_FILES)
    args = argparse.Namespace(
        **{name: alone.get(name, value) for name, value in vars(args).items()}
    )
    vars(args).update(input_feat_per_channel=80, input_channels=1)  # a speech task's, from its data
    cfg, symbols = convert_namespace_to_omegaconf(args), _LargeDictionary()
    task = SimpleNamespace(source_dictionary=symbols, target_dictionary=symbols, cfg=cfg.task)
    task.dictionaries, task.max_positions = [Dictionary()], lambda: 512
    with torch.device("meta"), hooks.literals_only():
        return cfg, models.build_model(cfg.model, task)


def refusals_of(args: argparse.Namespace) -> Iterator[str]:
    """Each message with which a run of `args` would be refused. The flag at fault comes first."""
    if not args.arch.startswith("moe_"):
        return
    args, built = copy.deepcopy(args), None
    while built is None:
        try:
            built = _model(args)
        except ConfigError as error:
            yield from (messages := str(error).splitlines())
            if not sum(_drop(args, message) for message in messages):
                return
    cfg, model = built
    sizes = [flags.read(args, name) for name in flags.PARALLEL_SIZES]
    layers = moe_layers_of(model)
    try:
        for config in {layer.config for layer in layers}:
            check_layout(*sizes, math.prod(sizes), config)  # type: ignore[call-arg]
    except ConfigError as error:
        yield f"{' and '.join(map(flags.flag, flags.PARALLEL_SIZES))}: {error}"
    ranks = cfg.distributed_training
    ranks.distributed_world_size = max(ranks.distributed_world_size, math.prod(sizes))
    criterion = object.__new__(CRITERION_REGISTRY[args.criterion])  # only its class counts
    torch.nn.Module.__init__(criterion)
    yield from refusals.of_any_twin(cfg, model)
    if layers:
        yield from refusals.of_training(cfg, model, criterion)
    if layers and sizes != [1, 1]:
        yield from refusals.of_split_training(cfg, model, criterion)


def _drop(args: argparse.Namespace, message: str) -> bool:
    """Unset the flag that `message` refuses outright, so that the next refusal can be found."""
    found = re.match(r"--([\w-]+)=\S+ cannot be used", message)
    name = found[1].replace("-", "_") if found else ""
    if not getattr(args, name, None):
        return False
    value = vars(args)[name]
    vars(args)[name] = flags.read(None, name) or type(value)()
    return bool(vars(args)[name] != value)
