"""The `moe-layers` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from moe_layers.options import ConfigError
from moe_recipes.bench import command as bench
from moe_recipes.commands import checkpoints, recipes, runs


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moe-layers", description="Train Mixture-of-Experts models in fairseq or Megatron."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (recipes, runs, checkpoints):
        module.add_commands(commands)
    bench.add_parser(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status.

    Args:
        arguments: the words after `moe-layers`. By default, this process's own.

    Returns:
        0 on success, 1 if the host or a check failed, and 2 if the input was refused.
    """
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # no locale is set
    parser = _parser()
    args, more = parser.parse_known_args(arguments)
    if "overrides" in args and not any(word.startswith("-") for word in more):
        args.overrides = [*args.overrides, *more]  # those that follow a flag come back unparsed
    elif more:
        parser.error(f"unrecognized arguments: {' '.join(more)}")
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except ModuleNotFoundError as error:
        from moe_recipes.installing import install_command_for

        print(
            f"error: this needs the module {error.name}. Install it with:\n"
            f"  {install_command_for(error.name or '')}",
            file=sys.stderr,
        )
        return 2
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        from moe_recipes.run.failures import OUT_OF_MEMORY

        if not OUT_OF_MEMORY.search(cause := f"{type(error).__name__}: {error}"):
            raise
        print(
            f"error: this does not fit in memory ({cause.splitlines()[0]}): "
            "use smaller sizes, or a larger machine",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("stopped", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
