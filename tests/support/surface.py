"""Usage: surface.py core|fairseq|megatron FILE. Writes what a program can rely on, as JSON.

It uses public names alone, so it describes whichever version is on the path. Each entry maps a
name to its facts. `breaks` compares two descriptions.
"""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.metadata
import inspect
import io
import json
import re
import runpy
import sys
import tomllib
from pathlib import Path
from unittest import mock

# Beside every `__all__`: what the docs, and `Host`'s docstrings, tell a user to use.
DOCUMENTED = {
    "moe_layers.attention.patterns": "Layout MODES option",
    "moe_layers.options": "ConfigError option",
    "moe_layers.routing.noise": "Dice",
    "moe_layers.routing.router": "Router",
    "moe_recipes.cli": "main",
    "moe_recipes.gradients": "Piece save_pieces",
    "moe_recipes.hosts": "Footprint Host LanguageModel Scored Translator Weight find_host",
    "moe_recipes.schema": "Recipe",
    "moe_recipes.step_log": "StepLog",
}
DOCUMENTED_METHODS = ("__call__", "_draw")
UNPACKED = ("moe_layers.MoEOutput",)  # tuples that we return, where even a new field breaks
RUNNABLE = ("moe_recipes", "moe_recipes.exchange_probe", "moe_megatron", "moe_megatron.pretrain")
FIXTURES = Path(__file__).parents[1] / "fixtures"
REQUIRED = "(required)"


def _text(value):
    """The same in every process, and after a config has gained a field."""
    if dataclasses.is_dataclass(value) and value == type(value)():
        return f"{type(value).__name__}()"
    if value is inspect.Parameter.empty:
        return REQUIRED
    if inspect.isfunction(value):
        return "(a function)"
    return re.sub(" at 0x[0-9a-f]+", "", repr(value))


def _signature(function):
    """The arguments that go by position, in order, and the default of each argument."""
    every = inspect.signature(function).parameters.values()
    arguments = [one for one in every if one.name != "self"]
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return {
        "positions": [one.name for one in arguments if one.kind <= one.POSITIONAL_OR_KEYWORD],
        "defaults": {
            stars.get(one.kind, one.name): "" if one.kind in stars else _text(one.default)
            for one in arguments
            if one.kind != one.POSITIONAL_ONLY
        },
    }


def _members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("moe_")]
    for member in sorted({member for base in ours for member in vars(base)}):
        if not member.startswith("_") or member in DOCUMENTED_METHODS:
            is_method = inspect.isroutine(value := getattr(cls, member)) and not _is_field(
                cls, member
            )
            yield f"{name}.{member}", _signature(value) if is_method else {}


def _is_field(cls, name):
    return name in getattr(cls, "__dataclass_fields__", ())


def _describe(name, value):
    if inspect.ismodule(value):
        yield name, {}
        yield from _exported(value.__name__)
    elif inspect.isclass(value):
        bases = (base for base in value.__mro__ if not base.__module__.startswith("moe_"))
        facts = {"bases": sorted(base.__name__ for base in bases)}
        facts |= {} if issubclass(value, Exception) else _signature(value)
        if name in UNPACKED:
            facts["unpacks as"] = list(value._fields)
        yield name, facts | {"must define": sorted(getattr(value, "__abstractmethods__", ()))}
        yield from _members(name, value)
    elif callable(value):
        yield name, _signature(value)
    else:
        yield name, {"choices": sorted(value)} if isinstance(value, dict) else {}


def _named(module, names):
    """What cannot be imported is left out, and so shows as removed."""
    for name in names:
        try:
            value = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError):
            continue
        yield from _describe(f"{module}.{name}", value)


def _exported(module):
    return _named(module, importlib.import_module(module).__all__)


def _returned(name, value):
    """Users reach these through a result, and never import their classes."""
    yield from ((f"{name}.{one}", {}) for one in vars(value) if not one.startswith("_"))
    yield from _members(name, type(value))


def _flags(command, parser):
    positionals = [one.dest for one in parser._actions if not one.option_strings]
    needed = [(one.option_strings or [one.dest])[0] for one in parser._actions if one.required]
    yield command, {"positions": positionals, "must define": sorted(needed)}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(f"{command} {name}", inner)
            continue
        if isinstance(action, argparse._HelpAction):
            continue
        facts = {"values": action.nargs, "default": _text(action.default)}
        facts |= {"choices": sorted(map(str, action.choices))} if action.choices else {}
        for flag in action.option_strings or [action.dest]:
            yield f"{command} {flag}", facts
        for variable in re.findall(r"MOE_MEGATRON_\w+", action.help or ""):
            yield f"${variable}", {"flag": action.option_strings[0]}


def _parser_of(run):
    """The parser whose help the program prints."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        mock.patch.object(sys, "argv", ["program", "--help"]),
        contextlib.suppress(SystemExit),
    ):
        run(run_name="__main__")
    return print_help.call_args.args[0]


def _parser_of_module(name):
    return _parser_of(lambda **options: runpy.run_module(name, **options))


def _printed(*words):
    from moe_recipes.cli import main

    with contextlib.redirect_stdout(said := io.StringIO()):
        assert main(words) == 0
    return said.getvalue()


def _keys(prefix, schema):
    for name, key in schema.get("properties", {}).items():
        facts = {"types": sorted(key["type"]), "default": _text(key.get("default"))}
        facts |= {"choices": sorted(map(str, key["enum"]))} if "enum" in key else {}
        yield prefix + name, facts
        yield from _keys(f"{prefix}{name}.", key)


def core():
    import torch

    import moe_layers

    root = Path(moe_layers.__file__).parents[1]
    yield from _exported("moe_layers")
    for module, names in DOCUMENTED.items():
        yield from _named(module, names.split())
    layer = moe_layers.MoE(moe_layers.MoEConfig(4, 4, 2, backend="torch"))
    yield from _returned("MoEOutput.stats", layer(torch.ones(1, 4)).stats)
    inspection = moe_layers.inspect_checkpoint(FIXTURES / "pytorch_format_1")
    yield from _returned("inspect_checkpoint()", inspection)

    yield from _flags("moe-layers", _parser_of_module("moe_recipes"))
    script = str(root / "tools/gpu_check.py")
    with mock.patch.object(sys, "path", [str(root / "tools"), *sys.path]):
        parser = _parser_of(lambda **options: runpy.run_path(script, **options))
    yield from _flags("tools/gpu_check.py", parser)
    yield from _keys("recipe key ", json.loads(_printed("recipes", "--schema")))
    yield from ((f"recipe {file.stem}", {}) for file in sorted(root.glob("recipes/*.yaml")))
    for name in RUNNABLE:
        with contextlib.suppress(ImportError):
            runpy._get_module_details(name)
            yield f"python -m {name}", {}
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    for group, entries in {"scripts": project["scripts"], **project["entry-points"]}.items():
        for name, target in entries.items():
            yield f"entry point {group} {name}", {"target": target}


def _added_by(owner, stock):
    """Our flags. A config's fields have their names too, in YAML and in checkpoints."""
    ours, theirs = (argparse.ArgumentParser(allow_abbrev=False) for _ in range(2))
    owner.add_args(ours)
    stock.add_args(theirs)
    stock_flags = theirs._option_string_actions
    ours._actions[:] = [one for one in ours._actions if one.option_strings[0] not in stock_flags]
    return ours


def fairseq():
    import moe_fairseq  # noqa: F401  # isort: skip  (fairseq needs its patches)
    from fairseq import criterions, models

    yield from _exported("moe_fairseq")
    yield from _named("moe_fairseq.recipe", ["FairseqHost"])
    for flag, registry in (
        ("--arch", models.MODEL_REGISTRY),
        ("--criterion", criterions.CRITERION_REGISTRY),
    ):
        for name in sorted(name for name in registry if name.startswith("moe_")):
            parser = _added_by(registry[name], registry[name.removeprefix("moe_")])
            yield from _flags(command := f"fairseq-train {flag} {name}", parser)
            yield f"{command} fields", {"choices": sorted(one.dest for one in parser._actions)}
    yield (
        "fairseq-train --arch",
        {"choices": sorted(name for name in models.ARCH_MODEL_REGISTRY if name.startswith("moe_"))},
    )


def megatron():
    yield from _named("moe_megatron.compat", ["install"])
    yield from _flags("python -m moe_megatron", _parser_of_module("moe_megatron"))
    parser = _parser_of_module("moe_megatron.pretrain")
    yield from _exported("moe_megatron")
    yield from _named("moe_megatron.recipe", ["MegatronHost"])
    from megatron.core.transformer.transformer_config import TransformerConfig

    # Which of these there are is Megatron's choice.
    fields = [one for one in parser._actions if _is_field(TransformerConfig, one.dest)]
    parser._actions[:] = [one for one in parser._actions if one not in fields]
    yield from _flags("python -m moe_megatron.pretrain", parser)
    yield with_this_megatron(), {"choices": sorted(f for one in fields for f in one.option_strings)}


def with_this_megatron():
    return f"with megatron-core {importlib.metadata.version('megatron-core')}"


def _keeps(fact, old, new):
    if fact == "positions":
        return new[: len(old)] == old
    if fact == "defaults":
        same = all(
            new.get(name) == value or (value == REQUIRED and name in new)
            for name, value in old.items()
        )
        return same and all(name in old for name, value in new.items() if value == REQUIRED)
    if fact in ("bases", "choices", "types"):
        return {*old} <= {*new}
    if fact == "must define":
        return {*new} <= {*old}
    return old == new


def breaks(released, today):
    """A line for each name that is gone, and for each fact that a program could trip over."""
    found = []
    for name, facts in released.items():
        if name not in today:
            found.append(f"{name} is gone")
            continue
        now = today[name]
        if "choices" in facts and "choices" not in now:
            now = now | {"choices": facts["choices"]}  # any value is taken
        for fact in sorted({*facts, *now.keys() & {"choices"}}):
            if fact not in facts or fact not in now or not _keeps(fact, facts[fact], now[fact]):
                found.append(f"{name}: {fact} was {facts.get(fact)}, and is {now.get(fact)}")
    return found


if __name__ == "__main__":
    part = {"core": core, "fairseq": fairseq, "megatron": megatron}[sys.argv[1]]
    entries = dict(part())
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in entries.items())
    Path(sys.argv[2]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
