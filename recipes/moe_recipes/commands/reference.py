"""`moe-layers recipes`: the bundled recipes, and the keys as JSON Schema and Markdown."""

import json
from typing import Any

from moe_layers.options import Option, as_text
from moe_recipes.hosts import host_names
from moe_recipes.recipe.loading import bundled
from moe_recipes.recipe.schema import (
    BLEND,
    KEYS,
    LARGEST_TOTALS,
    LISTS,
    PAIRS,
    SPECIAL_KEYS,
    default_of,
)

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", tuple: "array"}
_BOUNDS = {
    "at_least": "minimum",
    "at_most": "maximum",
    "above": "exclusiveMinimum",
    "below": "exclusiveMaximum",
}
_TEXT_OR_LIST = {"type": ["string", "array", "null"], "items": {"type": ["string", "number"]}}


def listing() -> str:
    """Return a line for each bundled recipe: its name and its first comment."""
    width = max(map(len, bundled()))
    return "\n".join(
        f"{name:<{width}}  {path.read_text().splitlines()[0].removeprefix('# ')}"
        for name, path in bundled().items()
    )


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
    if (default := default_of(key)) is not None:
        found["default"] = default
    found["type"] += {BLEND: ["object", "array"], "train.wandb": ["boolean"]}.get(key, [])
    return found | (_TEXT_OR_LIST if key in LISTS else {})


def json_schema() -> str:
    """Return the JSON Schema of a recipe, which is `recipes/recipe.schema.json`."""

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
        "extends": {
            "description": SPECIAL_KEYS["extends"],
            "type": "string",
            "examples": [*bundled()],
        },
        "host_args": {"description": SPECIAL_KEYS["host_args"]} | _TEXT_OR_LIST,
    }
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A moe-layers recipe"}
    return json.dumps(head | root, indent=1) + "\n"


def markdown() -> str:
    """Return the table of all keys, which is `docs/keys.md`."""
    lines = [
        "# Recipe keys",
        "",
        "`moe-layers recipes --keys` prints this page. `null` gives a key its default, and removes",
        "the section `moe`, `moe.capacity` or `attention`. A dot marks the keys that may differ",
        "when a run resumes; the corpus may move, but its tokens must stay the same.",
        "",
        "| key | default | values | meaning |",
        "|---|---|---|---|",
        *(f"| `{key}` | | | {meaning} |" for key, meaning in SPECIAL_KEYS.items()),
    ]
    for key, declared in KEYS.items():
        default = "" if default_of(key) is None else as_text(default_of(key))
        mark = " ·" * (declared.rule.affects == "speed")
        item = "a pair" if key == PAIRS else "a path"
        values = f"{item}, or a list of them" if key in LISTS else declared.allowed
        values = "[weights by path, or corpora](data.md#blends)" if key == BLEND else values
        lines.append(f"| `{key}`{mark} | {default} | {values} | {declared.rule.help} |")
    lines += ["", "Together, the keys may ask for at most:", ""]
    lines += [f"- {most:,} {what}" for what, most in LARGEST_TOTALS.items()]
    return "\n".join(lines) + "\n"
