"""The `moe-layers` command."""

import argparse
import sys
from collections.abc import Sequence

from moe_layers.options import ConfigError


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
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    # Overrides that follow a flag come back unparsed.
    args, more = _parser().parse_known_args(arguments)
    try:
        from moe_recipes.loading import load
        from moe_recipes.train import train
        from moe_recipes.verify import verify
    except ModuleNotFoundError as error:
        print(f"error: {error}: install moe-layers with its [recipes] extra", file=sys.stderr)
        return 2
    try:
        recipe = load(args.recipe, [*args.overrides, *more])
        return train(recipe) if args.command == "train" else verify(recipe, args.steps, args.shrink)
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("stopped: the same command resumes from the last checkpoint", file=sys.stderr)
        return 130
