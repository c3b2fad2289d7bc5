"""`moe-layers recipes`: the bundled recipes, and the keys as YAML, JSON Schema and Markdown."""

import functools
import json
from dataclasses import MISSING
from typing import Any

import yaml

from moe_layers import Capacity, MoEConfig
from moe_layers.attention import settings
from moe_layers.options import Option, as_text, options_of
from moe_recipes.hosts import host_names
from moe_recipes.recipe.loading import bundled
from moe_recipes.recipe.schema import KEYS, PATH_LISTS, WORDS, Recipe, values_of

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", tuple: "array"}
_BOUNDS = {"at_least": "minimum", "above": "exclusiveMinimum", "below": "exclusiveMaximum"}
_INNER = {"moe": options_of(MoEConfig), "attention": settings.OPTIONS}
_TEXT_OR_LIST = {"type": ["string", "array", "null"], "items": {"type": ["string", "number"]}}


def listing() -> str:
    width = max(map(len, bundled()))
    return "\n".join(
        f"{name:<{width}}  {path.read_text().splitlines()[0].removeprefix('# ')}"
        for name, path in bundled().items()
    )


def _default(key: str) -> Any:
    """Within a section that is there. A section that may be absent has none of its own."""
    section, _, path = key.partition(".")
    declared = _INNER.get(section, {}).get(path, KEYS[key])
    if path.startswith("capacity."):
        declared = options_of(Capacity)[path.removeprefix("capacity.")]
    return None if declared.default is MISSING else declared.default


def as_yaml(recipe: Recipe) -> str:
    """A recipe of its own, with all that was inherited or filled in, and no plain default."""
    tree: dict[str, Any] = {}
    for key, value in values_of(recipe).items():
        if value is not None and (value != _default(key) or key == "moe.capacity.factor"):
            *sections, name = key.split(".")
            inner = functools.reduce(lambda at, step: at.setdefault(step, {}), sections, tree)
            inner[name] = value.split("\n") if key in PATH_LISTS and "\n" in value else value
    tree |= {"host_args": recipe.host_args} if recipe.host_args else {}
    return yaml.safe_dump(json.loads(json.dumps(tree)), sort_keys=False, allow_unicode=True)


def _property(key: str, declared: Option) -> dict[str, Any]:
    rule = declared.rule
    found: dict[str, Any] = {"description": rule.help, "type": [_TYPES[declared.kind], "null"]}
    limits = {name: getattr(rule, ours) for ours, name in _BOUNDS.items()}
    limits = {name: limit for name, limit in limits.items() if limit is not None}
    found |= {"items": {"type": "integer"} | limits} if declared.kind is tuple else limits
    if declared.kind is float:  # YAML 1.1 reads 3e-4 as text
        found |= {"type": ["number", "string", "null"], "pattern": r"^[\d.]+[eE][-+]?\d+$"}
    if choices := host_names() if key == "host" else rule.choices:
        found["enum"] = [*choices, None]
    if (default := _default(key)) is not None:
        found["default"] = default
    return found | (_TEXT_OR_LIST if key in PATH_LISTS else {})


def json_schema() -> str:
    def section() -> dict[str, Any]:
        return {"type": ["object", "null"], "additionalProperties": False, "properties": {}}

    root = section()
    for key, declared in KEYS.items():
        *sections, name = key.split(".")
        inner = root
        for step in sections:
            inner = inner["properties"].setdefault(step, section())
        inner["properties"][name] = _property(key, declared)
    root["properties"] |= {
        "extends": {"description": WORDS["extends"], "type": "string", "examples": [*bundled()]},
        "host_args": {"description": WORDS["host_args"]} | _TEXT_OR_LIST,
    }
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A moe-layers recipe"}
    return json.dumps(head | root, indent=1) + "\n"


def markdown() -> str:
    lines = [
        "# Recipe keys",
        "",
        "`moe-layers recipes --keys` prints this page. `null` gives a key its default, and removes",
        "the section `moe`, `moe.capacity` or `attention`. A dot marks the keys that may differ",
        "when a run resumes; the corpus may move, but its tokens must stay the same.",
        "",
        "| key | default | values | meaning |",
        "|---|---|---|---|",
        *(f"| `{key}` | | | {meaning} |" for key, meaning in WORDS.items()),
    ]
    for key, declared in KEYS.items():
        default = "" if _default(key) is None else as_text(_default(key))
        mark = " ·" * (declared.rule.affects == "speed")
        values = "a path, or a list of them" if key in PATH_LISTS else declared.allowed
        lines.append(f"| `{key}`{mark} | {default} | {values} | {declared.rule.help} |")
    return "\n".join(lines) + "\n"
