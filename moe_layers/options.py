"""Declare an option once, as a dataclass field; checks, host flags and recipe keys follow."""

import dataclasses
import difflib
import functools
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, TypeVar

Config = TypeVar("Config")
ALLOW_VARIABLE = "MOE_LAYERS_ALLOW_CHANGES"


class ConfigError(ValueError):
    """An option that is wrong or cannot be honoured. The message names it and gives the remedy."""


class BackendError(RuntimeError):
    """A back end cannot run here. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class Rule:
    help: str
    at_least: float | None = None
    above: float | None = None
    below: float | None = None
    choices: tuple[str, ...] | None = None
    # What a change means for trained weights: "model" alters the function that they compute,
    # "training" only how they are trained, and "speed" nothing beyond rounding.
    affects: str = "model"
    at_most: float | None = None


def option(default: Any = MISSING, *, help: str, **rule: Any) -> Any:
    """A dataclass field that carries a `Rule`."""
    return dataclasses.field(default=default, metadata={"rule": Rule(help, **rule)})


@dataclass(frozen=True)
class Option:
    """One leaf of a config. `path` is dotted for the members of a group: `losses.z`."""

    path: str
    kind: type
    optional: bool
    default: Any
    rule: Rule

    @property
    def flag(self) -> str:
        return self.path.replace(".", "-").replace("_", "-")

    def check(self, value: Any, name: str | None = None) -> Any:
        """Return `value` as the option's own type, or refuse it under `name`."""
        if value is None and self.optional:
            return None
        if self.kind is tuple and isinstance(value, list | tuple):
            element = dataclasses.replace(self, kind=int, optional=False)
            return tuple(element.check(item, f"{name or self.path}[...]") for item in value)
        if not self._allows(value):
            raise ConfigError(f"{name or self.path}={value!r} is not allowed: use {self.allowed}")
        return self.kind(value)

    def parse(self, text: str, name: str) -> Any:
        """Read a value from a flag or an environment variable called `name`."""
        value: Any = text
        if self.kind is bool:
            value = {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
        elif self.kind is tuple:
            items = [item.strip() for item in text.strip("[]").split(",") if item.strip()]
            value = [int(item) if item.isdecimal() else item for item in items]
        elif self.kind in (int, float):
            try:
                value = self.kind(text)
            except ValueError:
                value = text
        return self.check(value, name)

    @property
    def allowed(self) -> str:
        rule = self.rule
        if rule.choices:
            return "one of " + ", ".join(rule.choices)
        nouns = {
            bool: "true or false",
            int: "a whole number",
            float: "a number",
            str: "text",
            tuple: "a list of whole numbers",
        }
        limits = {"of at least": rule.at_least, "above": rule.above, "below": rule.below}
        limits["at most"] = rule.at_most
        bounds = [f"{words} {limit}" for words, limit in limits.items() if limit is not None]
        return f"{nouns[self.kind]} {' and '.join(bounds)}".strip()

    def _allows(self, value: Any) -> bool:
        rule = self.rule
        if self.kind not in (int, float):
            return isinstance(value, self.kind) and (not rule.choices or value in rule.choices)
        family = numbers.Integral if self.kind is int else numbers.Real
        if isinstance(value, bool) or not isinstance(value, family):
            return False
        number: Any = value
        return (
            -math.inf < number < math.inf
            and (rule.at_least is None or number >= rule.at_least)
            and (rule.above is None or number > rule.above)
            and (rule.below is None or number < rule.below)
            and (rule.at_most is None or number <= rule.at_most)
        )


@functools.cache
def _members(cls: Any) -> tuple[Option, ...]:
    """The direct fields of a config class, groups among them."""
    hints = typing.get_type_hints(cls)
    members = []
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        optional = isinstance(hint, types.UnionType)
        kind = typing.get_args(hint)[0] if optional else hint
        if kind is Any:
            continue
        kind, rule = typing.get_origin(kind) or kind, field.metadata.get("rule", Rule(""))
        members.append(Option(field.name, kind, optional, field.default, rule))
    return tuple(members)


def options_of(cls: Any) -> dict[str, Option]:
    """Every leaf of a config class, by path. The leaves of an optional group are optional."""
    leaves = {}
    for member in _members(cls):
        if not dataclasses.is_dataclass(member.kind):
            leaves[member.path] = member
            continue
        for leaf in options_of(member.kind).values():
            path = f"{member.path}.{leaf.path}"
            absent: dict[str, Any] = {"optional": True, "default": None} if member.optional else {}
            leaves[path] = dataclasses.replace(leaf, path=path, **absent)
    return leaves


def validate(config: Any, owner: str | None = None) -> None:
    """Check every field of a frozen config, and store numbers as plain Python ones."""
    owner = owner or type(config).__name__
    for member in _members(config.__class__):
        value, name = getattr(config, member.path), f"{owner}.{member.path}"
        if not dataclasses.is_dataclass(member.kind):
            object.__setattr__(config, member.path, member.check(value, name))
        elif not isinstance(value, member.kind) and not (member.optional and value is None):
            remedy = f"{member.kind.__name__}(...)" + (" or None" if member.optional else "")
            raise ConfigError(f"{name}={value!r} is not allowed: use {remedy}")


def value_at(config: Any, path: str) -> Any:
    """The leaves of an absent group are None."""
    return functools.reduce(lambda group, name: getattr(group, name, None), path.split("."), config)


def flatten(config: Any) -> dict[str, Any]:
    """A config's values by path."""
    return {path: value_at(config, path) for path in options_of(type(config))}


def unflatten(cls: type[Config], values: Mapping[str, Any]) -> Config:
    """Build a config from values by path. None stands for the default."""
    fields: dict[str, Any] = {}
    for member in _members(typing.cast(Any, cls)):
        prefix = member.path + "."
        inner = {
            path.removeprefix(prefix): value
            for path, value in values.items()
            if path.startswith(prefix) and value is not None
        }
        if inner:
            fields[member.path] = unflatten(member.kind, inner)
        elif values.get(member.path) is not None:
            fields[member.path] = values[member.path]
    return cls(**fields)


def by_path(cls: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values from fields whose groups are dicts of some options, configs, or None."""
    options, members = options_of(cls), {member.path: member for member in _members(cls)}
    values: dict[str, Any] = {}
    for name, value in fields.items():
        group = members[name].kind if name in members else None
        if not dataclasses.is_dataclass(group):
            values[name] = value
            continue
        if value is None:
            value = dict.fromkeys(options_of(group))
        elif type(value) is group:
            value = flatten(value)
        elif not isinstance(value, Mapping):
            raise ConfigError(f"{name}={value!r} is not allowed: use a dict of its options")
        values |= {f"{name}.{path}": inner for path, inner in value.items()}
    for path, value in values.items():
        if path not in options:
            raise ConfigError(f"{path} is not an option: {suggest(path, options)}")
        if value is not None:
            options[path].check(value)
    return values


def as_text(value: Any) -> str:
    """What `Option.parse` reads back as `value`."""
    return ",".join(map(str, value)) or "[]" if isinstance(value, tuple) else str(value).lower()


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a sentence that refuses an unknown name."""
    names = sorted(known)
    nearest = [one for one in names if one.endswith(f".{name}")]
    nearest = nearest or difflib.get_close_matches(name, names, n=1)
    if nearest:
        return f"did you mean {' or '.join(nearest)}?"
    if len(names) > 30:  # their sections will do
        names = sorted({re.sub(r"\..*", ".*", one) for one in names})
    return f"use one of {', '.join(names)}"


def allowed_changes() -> set[str]:
    """Read `MOE_LAYERS_ALLOW_CHANGES`.

    Returns:
        The options and recipe keys that may differ from a checkpoint's.
    """
    return {name.strip() for name in os.environ.get(ALLOW_VARIABLE, "").split(",")}
