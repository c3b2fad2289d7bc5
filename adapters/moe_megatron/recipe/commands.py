"""`moe-layers check` for a Megatron command. It loads Megatron only where it must."""

import argparse
import contextlib
import io
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from moe_layers.options import ConfigError
from moe_recipes.hosts import Command, Verdict
from moe_recipes.hosts.commands import UNKNOWN, flag_groups

_OUR_SPEC, _OUR_SCRIPT = ["moe_megatron", "layer_spec"], "moe_megatron.pretrain"
_TELLING = re.compile(r"--(num-layers|hidden-size|num-experts|micro-batch-size|spec)(=|$)")
_LAUNCHERS = re.compile(r"torch\.distributed\.|deepspeed|moe_megatron$")
_STOCK_STACKS = re.compile(
    r"megatron\.core\.models\.\w+\.\w+_layer_specs (hybrid|mamba)_stack_spec"
)
_NOT_FROM_FLAGS = {
    "use_checkpoint_args": "--use-checkpoint-args: the checkpoint was not read",
    "heterogeneous_layers_config_path": "--heterogeneous-layers-config-path: it was not read",
}


class ChecksCommands:
    """The part of `MegatronHost` that serves `moe-layers check`. `Host` documents the methods."""

    def find_arguments(self, words: Sequence[str]) -> int | None:
        first = next((at for at, word in enumerate(words) if _TELLING.match(word)), None)
        programs = [
            at
            for at, word in enumerate(words[:first])
            if word.endswith(".py") or (at and words[at - 1] == "-m" and not _LAUNCHERS.match(word))
        ]
        for at in programs:
            if PurePath(words[at]).name.startswith("pretrain_") or words[at] == _OUR_SCRIPT:
                return at + 1 if words[at + 1 :] and words[at + 1].startswith(("-", "$")) else None
        if first is None:
            return None
        if programs:
            return programs[0] + 1
        return next(at for at, word in enumerate(words) if word.startswith("--"))

    def check_command(self, command: Command, start: int) -> Verdict:
        verdict = Verdict()
        if command.words[:start][-1:] == [_OUR_SCRIPT]:
            _check_our_script(command.words[start:], command.variables, verdict)
        else:
            _check_stock_script(command, start, verdict)
        return verdict


def _how_to_get_training() -> str:
    install = shlex.join([sys.executable, "-m", "pip", "install", "--no-deps"])
    return (
        "Megatron's parser is in megatron.training, which this megatron-core lacks. Put your "
        "checkout of Megatron-LM on PYTHONPATH. Or get 0.21, which runs on Python 3.11 too:\n"
        f"    {install} --target megatron-0.21 --ignore-requires-python --python-version 3.12 "
        "--only-binary :all: megatron-core==0.21.0\n"
        "    PYTHONPATH=megatron-0.21 moe-layers check ..."
    )


def _parse(words: list[str], name: str, verdict: Verdict) -> tuple[argparse.Namespace, list[str]]:
    """The arguments, and the flags that had to be left out. One wrong value hides nothing else."""
    from moe_megatron.check import arguments, patterns

    def readable(group: list[str], by_the_parser: bool) -> bool:
        flag, *values = [*group[0].split("=", 1), *group[1:]]
        try:
            patterns.refuse_huge(flag, values)
            if by_the_parser:
                arguments.parse(group)
        except ConfigError as error:
            left_out.append(flag)
            if not any(map(UNKNOWN.search, values)):
                verdict.errors.append(f"{name} cannot read a value: {error}")
            return False
        return True

    left_out: list[str] = []
    groups = [group for group in flag_groups(words) if readable(group, by_the_parser=False)]
    try:
        args, rest = arguments.parse([word for group in groups for word in group])
    except ConfigError:
        args, rest = arguments.parse(
            [word for one in groups if readable(one, True) for word in one]
        )
    for field, value in vars(args).items():  # as in `--recompute-modules mlp $MORE`
        if isinstance(value, list) and any(UNKNOWN.fullmatch(str(one)) for one in value[1:]):
            vars(args)[field] = [one for one in value if not UNKNOWN.fullmatch(str(one))]
    known = [flag for action in arguments.parser()._actions for flag in action.option_strings]
    verdict.add_unparsed(rest, known, name)
    return args, left_out + [word for word in rest if UNKNOWN.fullmatch(word)]


def _check_stock_script(command: Command, start: int, verdict: Verdict) -> None:
    from moe_megatron import compat
    from moe_megatron.check import arguments
    from moe_megatron.config import options

    if not arguments.has_training():
        raise ConfigError(_how_to_get_training())
    compat.install(for_script=True)
    from megatron.core import __version__

    from moe_megatron.check import objections, refusals

    name = f"Megatron {__version__.partition('+')[0]}"
    front, words = command.words[:start], command.words[start:]
    if launched := "moe_megatron" in front:  # its own flags may stand before the script
        words = front[front.index("moe_megatron") + 1 : -1] + words
    args, unread = _parse(words, name, verdict)
    if args.yaml_cfg:
        raise ConfigError("--yaml-cfg replaces the flags by a file, which is not read: give flags")
    _advise_on_spec(args.spec, verdict)
    args.spec = _OUR_SPEC
    typed = [word.partition("=")[0] for word in words]
    if not launched and (ours := [flag for flag in typed if flag in options.FLAGS.values()]):
        verdict.changes.append(f"put -m moe_megatron before the script, which lacks {ours[0]}")
    elif not launched and refusals.needs_launcher(args):
        verdict.changes.append("put -m moe_megatron before the script, for --mtp-num-layers")
    if {"--cuda-graph-modules", "--cuda-graph-scope"} & {*unread}:
        args.cuda_graph_modules = ["attn"]  # none would mean the whole layer
    if "--num-experts" in unread:
        args.num_experts = 512 * args.expert_model_parallel_size  # to judge the other flags
    elif not args.num_experts and any(map(UNKNOWN.fullmatch, unread)):
        verdict.errors.append("--num-experts is not among the flags that are known")
    notes = [note for field, note in _NOT_FROM_FLAGS.items() if getattr(args, field, None)]
    verdict.notes += notes
    config = None
    if unread or notes:
        verdict.notes.append(f"{name}'s own validation was left out, for it needs every value")
    else:
        config, objection = objections.validated(args, command.variables)
        verdict.host += [f"{name} itself objects: {objection}"] if objection else []
    config = config or arguments.config_of(args)
    try:
        for variable in options.VARIABLES.values():
            if UNKNOWN.search(vars(args).get(variable) or ""):
                vars(args)[variable] = None
        variables = command.variables | options.flags_as_variables(arguments.parser(), args, True)
        known = {key: value for key, value in variables.items() if not UNKNOWN.search(value)}
        options.PluginOptions.read(known, words).attach_to(config)
    except ConfigError as error:
        verdict.errors.append(str(error))
        options.PluginOptions.read({}, words).attach_to(config)
    _judge(config, args, verdict)


def _advise_on_spec(spec: list[str] | None, verdict: Verdict) -> None:
    given, ours = " ".join(spec or ()).strip("[]"), f"--spec {' '.join(_OUR_SPEC)}"
    if not given:
        verdict.changes.append(f"add {ours}")
    elif given == "local":
        verdict.changes.append(f"replace --spec local by {ours} --transformer-impl local")
    elif _STOCK_STACKS.fullmatch(given):
        verdict.changes.append(f"replace --spec {given} by {ours}, which builds the same stack")
    elif len(given.split()) != 2 or (given.split()[0] == _OUR_SPEC[0] and spec != _OUR_SPEC):
        verdict.errors.append(f"--spec {given} names no spec: write {ours}")
    elif spec != _OUR_SPEC:
        base = given.replace(" ", ":")
        verdict.changes.append(
            f"replace --spec {given} by {ours}, and set MOE_MEGATRON_BASE_SPEC={base} (with our "
            f"launcher, --moe-base-spec {base}). That module was not imported"
        )


def _check_our_script(words: list[str], variables: dict[str, str], verdict: Verdict) -> None:
    from moe_megatron import compat
    from moe_megatron.check import patterns

    compat.install()
    from moe_megatron.compat.validation import pretended_cluster
    from moe_megatron.pretrain import arguments

    for flag, *values in flag_groups([part for word in words for part in word.split("=", 1)]):
        patterns.refuse_huge(flag, values)
    if not any(word.startswith("--spec") for word in words):
        words = [*words, "--spec", *_OUR_SPEC]
        _advise_on_spec(None, verdict)
    with pretended_cluster(variables), contextlib.redirect_stderr(said := io.StringIO()):
        try:
            config = arguments.transformer_config(arguments.parse(words))
        except SystemExit:
            raise ConfigError(
                said.getvalue().strip().rpartition("error: ")[2] or "no flags"
            ) from None
        except (AssertionError, ValueError) as error:
            raise ConfigError(f"{_OUR_SCRIPT} would stop: {error}") from None
    _judge(config, None, verdict)


def _judge(config: Any, args: argparse.Namespace | None, verdict: Verdict) -> None:
    from moe_megatron.check import never_run, refusals
    from moe_megatron.config.notices import notices_of
    from moe_megatron.config.options import PluginOptions

    for problem in refusals.problems_of(config, args):
        verdict.refused += problem.flags
        verdict.refusals.append(problem.message.removeprefix("moe_megatron "))
    ours = PluginOptions.of(config)
    verdict.notes += notices_of(config)
    if not config.num_moe_experts and not ours.attention:
        verdict.notes.append("there is no --num-experts, so no layer would be ours")
        return
    patterns = (getattr(args, f"hybrid_{kind}_pattern", None) for kind in ("layer", "override"))
    verdict.never_run += never_run.parts_of(
        config, ours.typed_flags, next(filter(None, patterns), "")
    )
