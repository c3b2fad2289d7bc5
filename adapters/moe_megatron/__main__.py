"""`python -m moe_megatron SCRIPT ...` runs an unmodified pretrain script."""

import argparse
import os
import runpy
import sys
import sysconfig
from pathlib import Path

from moe_megatron import compat
from moe_megatron.config import fields, options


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
    typed = {word.partition("=")[0] for word in rest}
    for flag in fields.FSDP_FLAGS:  # before Megatron asks for all that FSDP would need
        if "moe_megatron" in rest and {flag, "--num-experts"} <= typed:
            parser.error(fields.fsdp_refusal(flag))
    # The script parses the command line itself, and may start other processes.
    os.environ.update(options.flags_as_variables(parser, ours, uses_our_layer))

    sys.argv = rest
    sys.path.insert(0, str(script.resolve().parent))  # as Python does; a checkout's Megatron wins
    # A checkout builds its dataset helpers with whichever `python3` is on the path.
    os.environ["PATH"] = os.pathsep.join(
        [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    )
    compat.install(for_script=True)
    from moe_megatron.compat.torch_view import script_globals  # --help needs no torch

    runpy.run_path(str(script), script_globals(script), "__main__")


if __name__ == "__main__":
    main()
