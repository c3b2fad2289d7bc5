"""The commands that look at a run or this machine: eval, generate, report, check and doctor."""

import argparse
from typing import Any

from moe_layers.options import ConfigError
from moe_recipes.commands.values import at_least

_OUT = "the `out` of a run"
_MODEL = f"{_OUT}, any checkpoint of a host or of transformers, or a Hugging Face name"


def add_commands(commands: Any) -> None:
    """Add these commands to `commands`, the subparsers of `moe-layers`."""

    def add(name: str, run: Any, help: str) -> Any:
        command = commands.add_parser(name, help=help, description=help)
        command.set_defaults(run=run)
        return command

    evaluate = add("eval", _eval, "give a model's perplexity, or also BLEU and chrF")
    evaluate.add_argument("out", help=_MODEL)
    flag = evaluate.add_argument_group("language models").add_argument
    flag("--text", nargs="+", metavar="FILE", help="files, folders or globs (default: held out)")
    flag("--text-key", metavar="KEY", help="their field or column (default: text)")
    flag("--sequence-length", type=at_least(2), help="default: as in training, or at most 1024")
    evaluate.add_argument("--json", action="store_true")

    generate = add("generate", _generate, "continue a text with a model, or translate it")
    generate.add_argument("out", help=_MODEL)
    generate.add_argument("--prompt", required=True)
    flag = generate.add_argument_group("language models").add_argument
    flag("--max-tokens", type=at_least(1), help="default: 200")
    flag("--temperature", type=at_least(0.0), help="0 takes the likeliest token (default: 0.8)")
    flag("--top-k", type=at_least(0), help="sample among this many tokens; 0 is all (default: 40)")
    flag("--seed", type=at_least(0), help="default: 1")
    flag = generate.add_argument_group("runs with data.languages").add_argument
    flag("--target-lang", "--to", metavar="CODE", help="default: the only one")
    flag("--source-lang", "--from", metavar="CODE", help="default: the only one that fits")
    for command in (evaluate, generate):
        command.add_argument(
            "--best", action="store_true", help="use the checkpoint that validated best"
        )
        command.add_argument(
            "--precision", choices=("fp32", "bf16"), default="fp32",
            help="of a language model's weights (default: fp32)",
        )  # fmt: skip
        command.add_argument(
            "--tokenizer", help="as data.tokenizer, for a checkpoint that has none"
        )
        command.add_argument("--data", help="fairseq, outside a run: the folder with its dict.txt")

    report = add("report", _report, "draw runs on one HTML page")
    report.add_argument(
        "outs", nargs="+", metavar="out", help=f"{_OUT}, a metrics file, or its folder"
    )
    report.add_argument("-o", "--output", help="default: report.html in the first run")

    check = add("check", _check, "say whether a Megatron or fairseq command is accepted")
    check.add_argument("files", nargs="+", metavar="FILE", help="a command, or a shell script")
    check.add_argument("--json", action="store_true")

    doctor = add("doctor", _doctor, "check this machine; exit with 0 if the tiny recipes can run")
    doctor.add_argument("--json", action="store_true")
    doctor.add_argument("--build", action="store_true", help="compile the kernels now")
    doctor.add_argument("--host", action="append", help="require this host alone")


def _trained(out: str) -> Any:
    from moe_recipes.run.resume import recipe_of_run

    recipe = recipe_of_run(out)
    if not any(recipe.checkpoints.glob("*")) or not recipe.prepared.is_dir():
        raise ConfigError(
            f"{out} has no checkpoint or no data: wait for its first save, or train it"
        )
    return recipe


def _model(args: argparse.Namespace) -> tuple[Any, Any]:
    """A run's recipe, and its checkpoint if one was named; or else None and a `Standalone`."""
    from moe_recipes.recipe.paths import expand_home
    from moe_recipes.run.resume import SETTINGS_FILE, run_of

    path, is_as_trained = expand_home(args.out), not (args.tokenizer or args.data)
    if is_as_trained and (path / SETTINGS_FILE).is_file():
        return _trained(args.out), None
    if args.best:
        raise ConfigError("--best chooses within a run: give its `out` alone, or leave --best out")
    if is_as_trained and path.exists() and (run := run_of(path)):
        return _trained(str(run)), path
    from moe_recipes.infer.standalone import Standalone

    return None, Standalone(args.out, args.precision, args.tokenizer, args.data)


def _eval(args: argparse.Namespace) -> int:
    if args.text_key and not args.text:
        raise ConfigError("--text-key would have no effect: add --text FILE")
    recipe, checkpoint = _model(args)
    from moe_recipes.infer.evaluation import Text, evaluate, evaluate_standalone

    text = Text(tuple(args.text or ()), args.text_key, args.sequence_length)
    if recipe is None:
        return evaluate_standalone(checkpoint, args.json, text)
    return evaluate(recipe, args.json, args.precision, args.best, checkpoint, text)


def _generate(args: argparse.Namespace) -> int:
    recipe, checkpoint = _model(args)
    if not args.prompt or any("\ud800" <= letter <= "\udfff" for letter in args.prompt):
        raise ConfigError("--prompt is empty or not UTF-8: write a few words")
    from moe_recipes.infer.directions import choose_pair

    if recipe is None and (args.source_lang or args.target_lang):
        raise ConfigError("--source-lang and --target-lang need a run: give its `out` alone")
    pair = recipe and choose_pair(recipe, args.source_lang, args.target_lang)
    from moe_recipes.infer.generation import Sampling, generate, generate_standalone

    given = {name: value for name in Sampling._fields if (value := vars(args)[name]) is not None}
    if recipe is None:
        return generate_standalone(checkpoint, args.prompt, Sampling(**given))
    if given and recipe.translates:
        flag = min(given).replace("_", "-")
        raise ConfigError(f"--{flag} is for language models, and this one translates: leave it out")
    return generate(
        recipe, args.prompt, Sampling(**given), args.precision, args.best, pair, checkpoint
    )


def _report(args: argparse.Namespace) -> int:
    from moe_recipes.recipe.paths import expand_home
    from moe_recipes.report.page import report

    return report(args.outs, expand_home(args.output) if args.output else None)


def _check(args: argparse.Namespace) -> int:
    from moe_recipes.check.commands import check

    return check(args.files, args.json)


def _doctor(args: argparse.Namespace) -> int:
    from moe_recipes.check.doctor import doctor

    return doctor(args.host, args.build, args.json)
