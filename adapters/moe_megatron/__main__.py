"""`python -m moe_megatron SCRIPT ...` runs an unmodified pretrain script."""

import argparse
import importlib.util
import os
import runpy
import sys
import sysconfig
from pathlib import Path

from moe_layers.options import ConfigError
from moe_megatron import compat
from moe_megatron.check import arguments
from moe_megatron.config import fields, options


def _refuse_before_megatron_validates(words: list[str]) -> None:
    """It would first ask for all that a refused option needs."""
    if not arguments.has_training():
        for flag in set(fields.FSDP_FLAGS) & set(words):
            raise ConfigError(fields.fsdp_refusal(flag))
        return
    compat.install(for_script=True)
    from moe_megatron.check.refusals import refuse_or_announce

    try:
        args, _ = arguments.parse(words)
    except ConfigError:  # the script's own parser may take it, or else says what is wrong
        return
    refuse_or_announce(args)


def main() -> None:
    """Take our flags off the command line, apply the patches, and run the script as `__main__`."""
    parser = argparse.ArgumentParser(
        prog="python -m moe_megatron",
        usage="%(prog)s SCRIPT [the script's flags] --spec moe_megatron layer_spec [options]",
        description="Runs an unmodified Megatron pretrain script. It adds the flags below and, "
        "on a machine without CUDA, makes Megatron run on the CPU.",
        add_help=False,
        allow_abbrev=False,
    )
    options.add_flags(parser)
    ours, rest = parser.parse_known_args()
    if not rest or rest[0] in ("-h", "--help"):
        parser.print_help()
        raise SystemExit(0 if rest else 2)
    script = Path(rest[0])
    if not script.is_file():
        parser.error(f"{script} is not a file: name a script first, such as pretrain_gpt.py")
    uses_our_layer = "moe_megatron" in rest or b"moe_megatron" in script.read_bytes()
    # The script parses the command line itself, and may start other processes.
    os.environ.update(options.flags_as_variables(parser, ours, uses_our_layer))

    is_our_moe = "moe_megatron" in rest and any(word.startswith("--num-experts") for word in rest)
    if is_our_moe and not importlib.util.find_spec("transformer_engine"):
        # Megatron would insist on the library for a kernel that our layer replaces.
        rest = [word for word in rest if word != "--moe-permute-fusion"]

    sys.argv = rest
    sys.path.insert(0, str(script.resolve().parent))  # as Python does; a checkout's Megatron wins
    # A checkout builds its dataset helpers with whichever `python3` is on the path.
    os.environ["PATH"] = os.pathsep.join(
        [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    )
    if is_our_moe:
        try:
            _refuse_before_megatron_validates(rest[1:])
        except ConfigError as error:
            parser.exit(2, f"{parser.prog}: error: {error}\n")
    compat.install(for_script=True)
    from moe_megatron.compat.torch_view import script_globals  # --help needs no torch

    runpy.run_path(str(script), script_globals(script), "__main__")


if __name__ == "__main__":
    main()
