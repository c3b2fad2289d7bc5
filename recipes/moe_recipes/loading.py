"""Read a recipe from YAML, and apply `key=value` overrides."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from moe_layers.options import ConfigError, suggest
from moe_recipes import schema
from moe_recipes.text import read_text

_MAX_BYTES = 1 << 20
_MAX_DEPTH = 8
_MAX_ENTRIES = 10_000


def bundled() -> dict[str, Path]:
    package = Path(__file__).parent
    # In a checkout, installed editable or not at all, they lie beside the package.
    folder = package / "bundled" if (package / "bundled").is_dir() else package.parent
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if name in bundled():
        return bundled()[name]
    raise ConfigError(f"{name} is neither a file nor a bundled recipe: {suggest(name, bundled())}")


def _compose(text: str) -> yaml.Node | None:
    """Nodes keep scalars as text, so each key's own type decides: `lr: 3e-4` is a number."""
    try:
        return yaml.compose(text, Loader=yaml.SafeLoader)
    except RecursionError:
        raise ConfigError(f"it is nested too deeply: use at most {_MAX_DEPTH} levels") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = (
            " (use plain spaces, not tabs or no-break spaces)" if {"\t", "\xa0"} & {*text} else ""
        )
        raise ConfigError(f"{line}not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"not valid YAML: {error}") from None


def _entries(node: yaml.Node, key: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys with their text, None, or a list of text."""
    line = f"line {node.start_mark.line + 1}"
    if key.count(".") >= _MAX_DEPTH:
        raise ConfigError(f"{line}: it is nested too deeply: use at most {_MAX_DEPTH} levels")
    if isinstance(node, yaml.ScalarNode):
        yield key, None if node.tag.endswith(":null") else node.value
    elif isinstance(node, yaml.SequenceNode):
        if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
            raise ConfigError(f"{line}: {key} is a nested list: use a flat list of words")
        yield key, [item.value for item in node.value]
    elif not node.value:
        yield key, None
    else:
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise ConfigError(f"{line}: a key must be a plain word")
            yield from _entries(value, f"{key}.{name.value}" if key else name.value)


def _read_file(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise ConfigError(f"it is too large for a recipe: the limit is {_MAX_BYTES} bytes")
    root = _compose(read_text(path))
    if not isinstance(root, yaml.MappingNode) or not root.value:
        raise ConfigError("it holds no keys: a recipe starts like `host: fairseq`")
    values: dict[str, Any] = {}
    for key, value in _entries(root):
        if key in values:
            raise ConfigError(f"{key} is given twice: keep one")
        if len(values) == _MAX_ENTRIES:
            raise ConfigError(f"it has too many keys: the limit is {_MAX_ENTRIES}")
        values[key] = value
    return values


def _override(values: dict[str, Any], assignment: str) -> None:
    key, equals, text = assignment.partition("=")
    if not equals or not key:
        raise ConfigError(
            f"{assignment!r} is not an override: write key=value, as in train.steps=20"
        )
    if text in ("null", "~"):
        for inner in [path for path in values if path.startswith(key + ".")]:
            del values[inner]
        values[key] = None
    elif text.startswith(("{", "[")) and key not in schema.KEYS and (node := _compose(text)):
        values.update(_entries(node, key))
    else:
        values[key] = text


def _split(host_args: str | list[str] | None) -> tuple[str, ...]:
    if not isinstance(host_args, str):
        return tuple(host_args or ())
    try:
        return tuple(shlex.split(host_args))
    except ValueError as error:
        raise ConfigError(f"host_args={host_args!r} cannot be split into words: {error}") from None


def load(name: str, overrides: Sequence[str] = ()) -> schema.Recipe:
    """`name` is a path, or the name of a bundled recipe."""
    path = _find(name)
    try:
        values = _read_file(path)
        for assignment in overrides:
            _override(values, assignment)
        host_args = _split(values.pop("host_args", None))
        return schema.build(values, host_args)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
