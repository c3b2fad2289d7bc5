"""Make a checked `Recipe` from values by dotted key."""

import dataclasses
import json
import re
from dataclasses import MISSING
from typing import Any

from moe_layers import presets
from moe_layers.attention.patterns import MODES
from moe_layers.options import ConfigError, Option, suggest, unflatten
from moe_recipes.recipe import blend
from moe_recipes.recipe.conflicts import check_together, check_totals
from moe_recipes.recipe.schema import (
    BLEND,
    KEYS,
    LISTS,
    PAIRS,
    SECTIONS,
    SPECIAL_KEYS,
    Model,
    Recipe,
    Settings,
    values_of,
)


def checked_value(key: str, value: Any) -> Any:
    """Return the typed `value` of a dotted `key`, which may be text, or raise a `ConfigError`."""
    if key in SECTIONS:
        inner = ", ".join(path for path in KEYS if path.startswith(key + "."))
        raise ConfigError(f"{key}={value!r} is not allowed: it is a section, with the keys {inner}")
    if key not in KEYS:
        raise ConfigError(f"{key} is not a key: {suggest(key, [*KEYS, *SECTIONS, *SPECIAL_KEYS])}")
    declared: Option = KEYS[key]
    if key == BLEND:
        return blend.as_json(value)
    if key == "train.wandb":
        return _wandb_project(value)
    if declared.kind is tuple and isinstance(value, list):
        value = ",".join(value)
    elif key in LISTS and isinstance(value, list):
        value = "\n".join(value)
    if key == PAIRS and isinstance(value, str):  # one form, since a resume compares it
        value = "\n".join(value.replace(",", " ").split())
    if key.startswith("data.") and value == "":
        raise ConfigError(f"{key} is empty: give it a value, or null for the default")
    return declared.parse(value, key) if isinstance(value, str) else declared.check(value, key)


def _wandb_project(value: Any) -> str | None:
    switch = {"true": "moe-layers", "yes": "moe-layers", "on": "moe-layers"}
    switch |= dict.fromkeys(("false", "no", "off"), "")
    name = switch.get(str(value).lower(), value)
    if not isinstance(name, str) or not re.fullmatch(r"([\w.-]+/)?[^/\\#?%:]{1,128}|", name):
        raise ConfigError(
            f"train.wandb={value!r} is not allowed: use true, PROJECT or ENTITY/PROJECT, "
            "of up to 128 characters without \\ # ? % or :"
        )
    return name or None


def build(values: dict[str, Any], host_args: tuple[str, ...]) -> Recipe:
    """Return a recipe, or raise a `ConfigError` that begins with the wrong key.

    Args:
        values: by dotted key, as typed values or as text. None stands for the default.
        host_args: more words for the host's command.
    """
    checked = {
        key: checked_value(key, value)
        for key, value in values.items()
        if value is not None or key not in {*KEYS, *SECTIONS}
    }
    required = [key for key, declared in KEYS.items() if declared.default is MISSING]
    if any(key.startswith("moe.") for key in checked):
        required += ["moe.num_experts", "moe.hidden_dim"]
        if checked.get("model.from_checkpoint"):  # each expert is a copy of the dense layer
            checked.setdefault("moe.hidden_dim", checked.get("model.ffn_dim", Model.ffn_dim))
        checked["moe.model_dim"] = checked.get("model.dim", Model.dim)
    if any(key.startswith("attention.") for key in checked):
        required.append("attention.mode")
    for key in required:
        if checked.get(key) in (None, ""):
            raise ConfigError(f"{key} is missing: {KEYS[key].rule.help}")
    try:
        settings = unflatten(Settings, _with_preset(checked, values))
        members = {one.name: getattr(settings, one.name) for one in dataclasses.fields(settings)}
        recipe = Recipe(**members, host_args=host_args)
        check_totals(recipe)
        check_together(recipe)
    except ConfigError as error:
        text = str(error).replace("MoEConfig.", "moe.").replace("Capacity.", "moe.capacity.")
        layouts = "|".join(kind.__name__ for kind in MODES.values())
        raise ConfigError(re.sub(rf"^({layouts})\.", "attention.", text)) from None
    return recipe


def _with_preset(checked: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A key or a section that is null has its plain default, not the preset's value."""
    if not checked.get("moe.preset"):
        return checked
    nulls = tuple(f"{key}." for key, value in given.items() if value is None and key != "moe")
    stated = dict.fromkeys(key for key in KEYS if f"{key}.".startswith(nulls)) | checked
    of_moe = {key[4:]: value for key, value in stated.items() if key.startswith("moe.")}
    # One config serves all layers, so it gets what the preset gives for each of their sizes.
    counts = checked.get("model.experts_per_layer") or [of_moe["num_experts"]]
    first, *others = (
        presets.fill(checked["moe.preset"], of_moe | {"num_experts": count}) for count in counts
    )
    filled = {
        path: value
        for path, value in first.items()
        if path == "num_experts" or all(other.get(path) == value for other in others)
    }
    return checked | {f"moe.{path}": value for path, value in filled.items()}


def with_values(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    """Return a checked copy with `changes`, by dotted key. A whole section may be set to None."""
    values = {
        key: value
        for key, value in values_of(recipe).items()
        if not any(key.startswith(f"{section}.") for section in changes)
    }
    return build(values | changes, recipe.host_args)


def from_json_values(values: dict[str, Any]) -> Recipe:
    """Like `build`, for values that were read from JSON, which has lists in place of tuples."""
    found = {
        key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
    }
    host_args = found.pop("host_args", ())
    return build(found, host_args)


def to_json(recipe: Recipe) -> str:
    """Return the recipe as one word, which a host's command can hand to its training script."""
    given = {key: value for key, value in values_of(recipe).items() if value is not None}
    return json.dumps(given | {"host_args": recipe.host_args})


def from_json(text: str) -> Recipe:
    """Return the recipe for which `to_json` gave `text`."""
    return from_json_values(json.loads(text))
