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
    train.add_argument("recipe", help="a YAML file, fairseq_lm_tiny or megatron_gpt_tiny")
    train.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        from moe_recipes.loading import load
        from moe_recipes.train import train
    except ModuleNotFoundError as error:
        print(f"error: {error}: install moe-layers with its [recipes] extra", file=sys.stderr)
        return 2
    try:
        return train(load(args.recipe, args.overrides))
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("stopped: the same command resumes from the last checkpoint", file=sys.stderr)
        return 130
