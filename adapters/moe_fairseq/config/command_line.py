"""What the plugin adds to the command lines of fairseq's executables."""

import argparse
from collections.abc import Callable, Sequence

from moe_fairseq.config import branch_flags
from moe_fairseq.config.flags import MoEFlags, flag


def _arch_in(words: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--arch", "-a", nargs="?")
    return parser.parse_known_args(words)[0].arch or ""


def check_arch(
    why_unknown: Callable[[str], str | None], parser: argparse.ArgumentParser, words: Sequence[str]
) -> None:
    """Refuse a twin that does not exist, for which argparse would only list all that do.

    Args:
        why_unknown: Gives the reason for an architecture's name, or None if it exists.
        parser: Reports the error.
        words: The command line.
    """
    if (arch := _arch_in(words)).startswith("moe_") and (reason := why_unknown(arch)):
        parser.error(f"argument --arch/-a: invalid choice: {reason}")


def complete(parser: argparse.ArgumentParser, words: Sequence[str], is_strict: bool) -> None:
    """Add the flags of the `moe` and `nllb` branches, and explain ours on a stock architecture.

    Args:
        parser: One that has the flags of the model and the task.
        words: The command line.
        is_strict: Whether unknown flags are errors. If not, the caller gets the refused ones too.
    """
    branch_flags.add_to(parser, refuses=is_strict)
    missing = {*map(flag, MoEFlags.__dataclass_fields__)} - parser._option_string_actions.keys()
    given = [name for word in words if (name := word.partition("=")[0]) in missing]
    if is_strict and given and (arch := _arch_in(words)) and not arch.startswith("moe_"):
        parser.error(f"{given[0]} needs an MoE twin: use --arch moe_{arch}")
