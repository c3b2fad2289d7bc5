"""`--dry-run`: takes a recipe's command through the start of fairseq-train, without any data."""

import argparse
import contextlib
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch
from fairseq import optim
from fairseq.data import encoders
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.optim import lr_scheduler

from moe_fairseq.compat import hooks
from moe_fairseq.config import flags
from moe_fairseq.generation import token_numbers
from moe_fairseq.generation.multilingual import json_flag
from moe_fairseq.recipe.checking import rehearsal
from moe_layers.options import ConfigError
from moe_layers.parallel.sizes import check_layout
from moe_recipes.hosts import Verdict


def rehearse(words: list[str], ranks: int) -> None:
    """Raise a `ConfigError` if fairseq-train would refuse these `words` on so many `ranks`."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--user-dir", nargs="?", const="")
    folder = finder.parse_known_args(words)[0].user_dir
    if Path(folder).name != "moe_fairseq":
        print(f"--user-dir {folder} is not imported, so fairseq was not asked", file=sys.stderr)
        return
    with _as_refusal("its parser"):
        args, rest, known = rehearsal.parse(words)
    rest = rehearsal.refuse_branch_flags(verdict := Verdict(), rest)
    if rest or verdict.refusals:
        verdict.add_unparsed(rest, known, "it")
        unknown = f"it does not know {shlex.join(rest)}: check host_args"
        raise ConfigError("\n".join(verdict.refusals + verdict.errors) or unknown)
    with _as_refusal("building the model"):
        if messages := [*rehearsal.refusals_of(args)]:
            raise ConfigError("\n".join(dict.fromkeys(messages)))
    check_layout(*(flags.read(args, name) for name in flags.PARALLEL_SIZES), ranks)  # type: ignore[call-arg]
    _check_validation(args)
    with _as_refusal(f"--optimizer {args.optimizer} with --lr-scheduler {args.lr_scheduler}"):
        cfg = convert_namespace_to_omegaconf(args)
        optimizer = optim.build_optimizer(cfg.optimizer, [torch.nn.Parameter(torch.zeros(2, 2))])
        lr_scheduler.build_lr_scheduler(cfg.lr_scheduler, optimizer).step_update(0)


@contextlib.contextmanager
def _as_refusal(stage: str) -> Iterator[None]:
    """fairseq refuses by assertions, and by errors of any class."""
    try:
        with hooks.literals_only():
            yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{stage} fails ({error!r}): check host_args") from None


def _check_validation(args: Namespace) -> None:
    """A run would find most of these only at its first validation."""
    metric = args.best_checkpoint_metric
    if not getattr(args, "eval_bleu", False):
        if metric.startswith("bleu"):
            raise ConfigError("--best-checkpoint-metric bleu needs BLEU: set train.eval_bleu=true")
        return
    pairs = getattr(args, "lang_pairs", "").split(",")
    scores = ["bleu", *(f"bleu_{pair}" for pair in pairs if pair)]
    if metric.lower().startswith(("bleu", "chrf")) and metric not in scores:
        raise ConfigError(
            f"--best-checkpoint-metric {metric} is not logged in validation: "
            f"use one of loss, {', '.join(scores)}"
        )
    json_flag(args, "eval_bleu_args")
    settings = json_flag(args, "eval_bleu_detok_args")
    if args.eval_bleu_detok != token_numbers.NAME:  # which needs the prepared data
        with _as_refusal(f"--eval-bleu-detok {args.eval_bleu_detok}"):
            encoders.build_tokenizer(Namespace(tokenizer=args.eval_bleu_detok, **settings))
