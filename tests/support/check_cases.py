"""`moe-layers check`, and the refusals that it shares with a run, inside a Megatron worker."""

import contextlib
import io
import json
import os
import sys

from support import megatron_cases

# isort: split
from moe_megatron import __main__ as launcher
from moe_megatron.check import arguments
from moe_megatron.config import fields, notices, problems
from moe_recipes import cli


def printed(folder, *words, env=None):
    """The exit status and the output of `moe-layers check`."""
    os.environ.update(env or {})
    with contextlib.chdir(folder), contextlib.redirect_stdout(said := io.StringIO()):
        return cli.main(["check", *words]), said.getvalue()


def verdicts(folder, commands, env=None):
    """The JSON record of each text in `commands`."""
    for number, text in enumerate(commands):
        (folder / str(number)).write_text(text)
    status, text = printed(folder, *map(str, range(len(commands))), "--json", env=env)
    records = json.loads(text)
    assert status == (0 if all(record["accepted"] for record in records) else 2)
    return records


def stock_flags_of_refused_fields():
    """Each refused field with the flag that its refusal names, and all of the parser's flags."""
    config = arguments.config_of(arguments.parse([])[0])
    named = {name: problems.flags_of(config, name) for name in fields.REFUSED}
    return named, {flag for action in arguments.parser()._actions for flag in action.option_strings}


def launch(script, flags):
    """What our launcher says, and its exit status."""
    before, status = (sys.argv, sys.path.copy()), 0
    sys.argv = ["launcher", str(script), *flags.split()]
    notices._announced.clear()
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        try:
            launcher.main()
        except SystemExit as stop:
            status = stop.code
        finally:
            sys.argv, sys.path[:] = before
    return status, said.getvalue()


def import_spec_in_a_stock_script(flags):
    """The refusal of a script that has parsed `flags`, and has no launcher."""
    from megatron.core.transformer.spec_utils import import_module
    from megatron.training import global_vars

    sys.argv[1:] = flags.split()
    vars(sys.modules["moe_megatron"]).pop("layer_spec", None)
    global_vars._GLOBAL_ARGS = arguments.parse(flags.split())[0]
    try:
        import_module(("moe_megatron", "layer_spec"))
    except ValueError as error:
        return str(error)
    finally:
        global_vars._GLOBAL_ARGS = None
    return "nothing was refused"


def graph_refusals(flags, cases):
    """For each set of fields, the refusal of a config that Megatron has validated."""
    messages = []
    for values in cases:
        args = megatron_cases.arguments.parse(flags.split())
        vars(args).update(values)
        config = megatron_cases.arguments.transformer_config(args)
        messages.append("".join(problem.message for problem in fields.problems_of(config)))
    return messages


def announced(flags):
    """What this rank prints while it builds a model twice."""
    notices._announced.clear()
    with contextlib.redirect_stdout(said := io.StringIO()):
        megatron_cases.start(flags)
        megatron_cases.start(flags).train_step()
    return [line for line in said.getvalue().splitlines() if line.startswith("moe-layers: ")]
