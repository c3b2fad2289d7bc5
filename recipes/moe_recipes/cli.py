"""The `moe-layers` command."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import moe_layers
from moe_layers.options import ConfigError
from moe_recipes.bench import command as bench


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moe-layers", description="Train Mixture-of-Experts models in fairseq or Megatron."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="train a recipe, or resume it",
        epilog="example: moe-layers train fairseq_lm_tiny data.text=book.txt moe.num_experts=16",
    )
    verify = commands.add_parser(
        "verify",
        help="check that a recipe's parallel layout gives the gradients of one process",
        epilog="example: moe-layers verify megatron_gpt_tiny parallel.expert=2 parallel.tensor=2",
    )
    verify.add_argument("--shrink", action="store_true", help="use a tiny model on the same layout")
    verify.add_argument("--steps", type=int, default=3, help="how many steps to compare")
    for command in (train, verify):
        command.add_argument("recipe", help="a YAML file, or the name of a bundled recipe")
        command.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    train.set_defaults(run=_train)
    verify.set_defaults(run=_verify)

    export = commands.add_parser(
        "export",
        help="write a trained language model as an ONNX file, and check it",
        epilog="example: moe-layers export runs/demo/fairseq model.onnx",
    )
    export.add_argument("source", help="a run's `out`, or a checkpoint of either host")
    export.add_argument("target", type=Path, help="the ONNX file")
    export.add_argument("--data", type=Path, help="fairseq: the folder with the model's dict.txt")
    export.add_argument("--overwrite", action="store_true", help="replace an existing file")
    export.set_defaults(run=_export)
    _add_checkpoint_commands(commands)
    bench.add_parser(commands)
    return parser


def _add_checkpoint_commands(commands: Any) -> None:
    inspect = commands.add_parser("inspect", help="describe a checkpoint; check that it is whole")
    inspect.add_argument("path", help="a checkpoint of any known format, or a folder of them")
    inspect.set_defaults(run=_inspect)
    convert = commands.add_parser(
        "convert",
        help="write a checkpoint's weights in another format",
        epilog="example: moe-layers convert Mixtral-8x7B-v0.1/ mixtral-megatron/",
    )
    convert.add_argument(
        "--to",
        choices=("safetensors", "fairseq", "megatron", "transformers"),
        help="default: by the name's ending (.safetensors; .pt is fairseq), or else megatron",
    )
    convert.set_defaults(run=_convert)
    upcycle = commands.add_parser(
        "upcycle",
        help="make a dense checkpoint of either host an MoE one",
        epilog="example: moe-layers upcycle runs/dense moe.pt num_experts=8 top_k=2",
    )
    upcycle.add_argument("--every", type=int, default=1, help="every n-th layer gets experts")
    upcycle.add_argument("--seed", type=int, default=1, help="draws the routers")
    upcycle.set_defaults(run=_upcycle)
    for command, needed in (
        (convert, "for Tutel and DeepSpeed"),
        (upcycle, "num_experts at least"),
    ):
        command.add_argument("source", help="a checkpoint, or a folder of them; it is only read")
        command.add_argument("target")
        command.add_argument(
            "overrides",
            nargs="*",
            default=[],
            metavar="option=value",
            help=f"the layer's: {needed}",
        )
        command.add_argument("--overwrite", action="store_true", help="replace an existing target")


# Each command imports what it needs when it runs, so that --help answers at once.


def _train(args: argparse.Namespace) -> int:
    from moe_recipes.loading import load
    from moe_recipes.train import train

    try:
        return train(load(args.recipe, args.overrides))
    except KeyboardInterrupt:
        print("stopped: the same command resumes from the last checkpoint", file=sys.stderr)
        return 130


def _verify(args: argparse.Namespace) -> int:
    from moe_recipes.loading import load
    from moe_recipes.verify import verify

    return verify(load(args.recipe, args.overrides), args.steps, args.shrink)


def _export(args: argparse.Namespace) -> int:
    from moe_recipes.export import export

    return export(args.source, args.target.expanduser(), args.data, args.overwrite)


def _inspect(args: argparse.Namespace) -> int:
    print(moe_layers.inspect_checkpoint(args.path))
    return 0


def _options(args: argparse.Namespace) -> dict[str, str]:
    if wrong := [word for word in args.overrides if "=" not in word]:
        raise ConfigError(f"{wrong[0]!r} is not an option: write option=value, as in top_k=2")
    return dict(word.split("=", 1) for word in args.overrides)


def _wrote(target: str, flags: list[str]) -> int:
    print(f"wrote {target}" + (f"\nits model's flags: {shlex.join(flags)}" if flags else ""))
    return 0


def _convert(args: argparse.Namespace) -> int:
    flags = moe_layers.convert_checkpoint(
        args.source, args.target, args.to, options=_options(args), overwrite=args.overwrite
    )
    return _wrote(args.target, flags)


def _upcycle(args: argparse.Namespace) -> int:
    flags = moe_layers.upcycle_checkpoint(
        args.source, args.target, _options(args),
        every=args.every, seed=args.seed, overwrite=args.overwrite,
    )  # fmt: skip
    return _wrote(args.target, flags)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, more = parser.parse_known_args(arguments)
    if "overrides" in args:
        args.overrides = [*args.overrides, *more]  # those that follow a flag come back unparsed
    elif more:
        parser.error(f"unrecognized arguments: {' '.join(more)}")
    try:
        status: int = args.run(args)
    except ModuleNotFoundError as error:
        print(f"error: {error}: install moe-layers with its [recipes] extra", file=sys.stderr)
        return 2
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("stopped", file=sys.stderr)
        return 130
    return status
