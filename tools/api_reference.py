"""Prints docs/api.md from the public names' signatures and docstrings. `make reference` runs it."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

MODULES = (
    "moe_layers",
    "moe_layers.functional",
    "moe_layers.layouts",
    "moe_layers.parallel.dispatch",
    "moe_layers.convert",
    "moe_recipes.hosts",
)
# Names outside a package's `__all__` that public calls return, or that an outside host needs.
MORE = {
    "moe_layers": (
        "moe_layers.layer.MoECall",
        "moe_layers.stats.MoEStats",
        "moe_layers.routing.route.Route",
        "moe_layers.kernels.ops.accumulation.Accumulator",
        "moe_layers.kernels.ops.accumulation.Buffer",
    ),
    "moe_recipes.hosts": (
        "moe_recipes.recipe.building.from_json",
        "moe_recipes.recipe.building.to_json",
        "moe_recipes.recipe.conflicts.require_defaults",
        "moe_layers.monitoring.step_log.StepLog",
        "moe_layers.monitoring.stop_file.stop_requested",
        "moe_layers.monitoring.gradient_dump.save_pieces",
        "moe_layers.monitoring.route_replay.RouteReplay",
    ),
}
HEADER = """# API reference

The public Python names, from their docstrings. `make reference` writes this page. The plugins are
described under [fairseq](fairseq.md) and [Megatron](megatron.md), and the command under
[recipes](recipes.md).
"""


def public_names(module_name: str) -> dict[str, Any]:
    module = importlib.import_module(module_name)
    found = {name: getattr(module, name) for name in module.__all__}
    for path in MORE.get(module_name, ()):
        home, name = path.rsplit(".", 1)
        found[path] = getattr(importlib.import_module(home), name)
    return {name: one for name, one in found.items() if not inspect.ismodule(one)}


def members(cls: type) -> dict[str, Any]:
    """The methods and properties that the class itself defines for its users."""
    kinds = (property, staticmethod, classmethod)
    return {
        name: getattr(cls, name)
        for name, member in vars(cls).items()
        if name[0] != "_" and name != "extra_repr"
        if (inspect.isfunction(member) or isinstance(member, kinds))
        and name not in getattr(cls, "__dataclass_fields__", ())
    }


def _call(name: str, target: Any) -> str:
    """Without annotations, which the docstring gives in words."""
    if isinstance(target, property) or getattr(target, "_is_protocol", False):
        return name
    if isinstance(target, type) and issubclass(target, Exception):
        return f"{name}({target.__bases__[0].__name__})"
    signature = inspect.signature(target)
    bare = [
        one.replace(annotation=one.empty)
        for one in signature.parameters.values()
        if one.name != "self"
    ]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    text = re.sub(r"<function (\w+) at \w+>", r"\1", text)
    return name + re.sub(r"=([A-Z]\w+)\([^()]*\)", r"=\1()", text)


def _markdown(docstring: str) -> str:
    lines: list[str] = []
    in_section = starts_item = False
    for line in docstring.splitlines():
        if re.fullmatch(r"(Args|Returns|Yields|Raises|Attributes):", line):
            lines, in_section, starts_item = [*lines, f"*{line}*", ""], True, True
        elif in_section and line.startswith("    "):
            named = re.match(r"    (\**[\w, ]*\w): (.*)", line)
            is_name = named and " " not in named[1].replace(", ", "")
            item = f"`{named[1]}`: {named[2]}" if named and is_name else line.strip()
            lines.append(("- " if is_name or starts_item else "  ") + item)
            starts_item = False
        else:
            lines.append(line)
    return "\n".join(lines)


def _options(cls: type) -> Iterator[str]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    for field in (field for field in fields if "rule" in field.metadata):
        rule = field.metadata["rule"]
        choices = f" ({', '.join(f'`{one}`' for one in rule.choices)})" if rule.choices else ""
        yield f"- `{field.name}`: {rule.help}{choices}"


def _entry(name: str, target: Any) -> Iterator[str]:
    yield f"### {name}"
    yield f"`{_call(name.rpartition('.')[2], target)}`"
    yield _markdown(inspect.getdoc(target) or "")
    if isinstance(target, type):
        yield "\n".join(_options(target))
        for member_name, member in members(target).items():
            yield f"**`.{_call(member_name, member)}`**"
            yield _markdown(inspect.getdoc(member) or "")


def page() -> str:
    parts = [HEADER.strip()]
    for module_name in MODULES:
        parts += [f"## {module_name}", inspect.getdoc(importlib.import_module(module_name)) or ""]
        for name, target in public_names(module_name).items():
            parts += _entry(name, target)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    print(page(), end="")
