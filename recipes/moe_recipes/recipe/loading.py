"""Read a recipe from YAML, and apply `key=value` overrides."""

import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml

from moe_layers.options import ConfigError, suggest
from moe_recipes.recipe import schema
from moe_recipes.recipe.building import build
from moe_recipes.recipe.paths import expand_home
from moe_recipes.text_files import read_text

_MAX_LENGTH = 1 << 20
_MAX_DEPTH = 8
_MAX_ENTRIES = 10_000  # keys and items, with aliases expanded
_MAX_PARENTS = 8
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TOO_DEEP = f"it is nested too deeply: use at most {_MAX_DEPTH} levels"
_TOO_MANY = (
    f"it has too many keys and items, with its aliases expanded: the limit is {_MAX_ENTRIES}"
)


class _Entry(NamedTuple):
    key: str  # dotted
    value: Any  # text, None, or a list of text
    line: int
    blank: bool = False  # nothing was written, not even null


def bundled() -> dict[str, Path]:
    """Return the files of the recipes that come with moe-layers, by name."""
    package = Path(__file__).parents[1]
    # In a checkout, installed editable or not at all, they lie beside the package.
    folder = package / "bundled" if (package / "bundled").is_dir() else package.parent
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _find(name: str, beside: Path | None = None) -> Path:
    """`beside` is the recipe that names it."""
    path = expand_home(name) if beside is None else beside.parent / expand_home(name)
    if os.path.isfile(path):  # noqa: PTH113 - Path's own raises on a name that is too long
        return path
    if name in bundled():
        return bundled()[name]
    raise ConfigError(f"{name} is neither a file nor a bundled recipe: {suggest(name, bundled())}")


def _refuse_excess(text: str) -> None:
    """Before any tree is built: the parser would overflow its stack."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, Loader=_LOADER)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH + 1 or count > 4 * _MAX_ENTRIES:
            raise ConfigError(_TOO_DEEP if depth > _MAX_DEPTH else _TOO_MANY)


def _compose(text: str) -> yaml.Node | None:
    """Nodes keep scalars as text, so each key's own type decides: `lr: 3e-4` is a number."""
    try:
        _refuse_excess(text)
        node: yaml.Node | None = yaml.compose(text, Loader=_LOADER)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        if "nesting depth" in str(error.problem):  # a newer parser has a limit of its own
            raise ConfigError(line + _TOO_DEEP) from None
        hint = "correct that line, and quote any text that holds : or * or {"
        if {"\t", "\xa0"} & {*text}:
            hint = "use plain spaces, not tabs or no-break spaces"
        raise ConfigError(f"{line}not valid YAML ({error.problem}): {hint}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"not valid YAML: {error}") from None
    return node


def _tree(node: yaml.Node, count: Iterator[int], depth: int = 0) -> Any:
    """A value that is not cut into dotted keys, because its own keys are paths."""
    if depth > _MAX_DEPTH or next(count) > _MAX_ENTRIES:
        raise ConfigError(_TOO_DEEP if depth > _MAX_DEPTH else _TOO_MANY)
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_tree(item, count, depth + 1) for item in node.value]
    found = {}
    for name, value in node.value:
        if not isinstance(name, yaml.ScalarNode) or name.tag.endswith(":merge"):
            raise ConfigError(f"line {name.start_mark.line + 1}: a key must be a plain word")
        if name.value in found:
            raise ConfigError(f"line {name.start_mark.line + 1}: {name.value} is given twice")
        found[name.value] = _tree(value, count, depth + 1)
    return found


def _entries(node: yaml.Node, key: str = "", depth: int = 0) -> Iterator[_Entry]:
    line = node.start_mark.line + 1
    if depth > _MAX_DEPTH:
        raise ConfigError(f"line {line}: {_TOO_DEEP}")
    if isinstance(node, yaml.ScalarNode):
        yield _Entry(
            key,
            None if node.tag.endswith(":null") else node.value,
            line,
            not node.value and node.tag.endswith(":null"),
        )
    elif key == schema.BLEND:
        yield _Entry(key, _tree(node, itertools.count()), line)
    elif isinstance(node, yaml.SequenceNode):
        if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
            raise ConfigError(f"line {line}: {key} is a nested list: use a flat list of words")
        yield _Entry(key, [item.value for item in node.value], line)
    elif not node.value:
        yield _Entry(key, None, line, True)
    else:
        seen = set()
        for name, value in node.value:
            line = name.start_mark.line + 1
            if not isinstance(name, yaml.ScalarNode):
                raise ConfigError(f"line {line}: a key must be a plain word")
            if name.tag.endswith(":merge"):
                raise ConfigError(f"line {line}: << is not supported: use `extends`")
            inner = f"{key}.{name.value}" if key else name.value
            yield from _entries(value, inner, depth + 1)
            if inner in seen:
                raise ConfigError(f"line {line}: {inner} is given twice: join the two")
            seen.add(inner)


def _listed(node: yaml.Node, key: str = "") -> list[_Entry]:
    found: dict[str, _Entry] = {}
    size = 0
    for entry in _entries(node, key):
        if entry.key in found:
            raise ConfigError(f"line {entry.line}: {entry.key} is given twice: keep one")
        size += 1 + (len(entry.value) if isinstance(entry.value, list) else 0)
        if size > _MAX_ENTRIES:
            raise ConfigError(_TOO_MANY)
        found[entry.key] = entry
    return list(found.values())


def text_of(name: str) -> str:
    """Return a recipe's text, without the line for editors: no schema lies beside a copy."""
    text = read_text(_find(name), _MAX_LENGTH)
    return text.replace("# yaml-language-server: $schema=recipe.schema.json\n", "")


def _read_file(path: Path) -> list[_Entry]:
    root = _compose(read_text(path, _MAX_LENGTH))
    if not isinstance(root, yaml.MappingNode) or not root.value:
        raise ConfigError("it holds no keys: a recipe starts like `host: fairseq`")
    return _listed(root)


class _Values:
    """The keys so far, and where each was written."""

    def __init__(self) -> None:
        self.by_key: dict[str, Any] = {}
        self.places: dict[str, str] = {}

    def set(self, key: str, value: Any, place: str) -> None:
        if value is None:  # for a section, that undoes all its keys
            for inner in [path for path in self.by_key if path.startswith(key + ".")]:
                del self.by_key[inner], self.places[inner]
        self.by_key[key], self.places[key] = value, place

    def read(self, path: Path, children: tuple[Path, ...] = ()) -> None:
        if path.resolve() in children or len(children) > _MAX_PARENTS:
            raise ConfigError(
                f"it extends itself, or more than {_MAX_PARENTS} recipes in a row: remove one"
            )
        entries = {entry.key: entry for entry in _read_file(path)}
        if (parent := entries.pop("extends", None)) and parent.value is not None:
            try:
                if not isinstance(parent.value, str):
                    raise ConfigError("name one recipe")
                self.read(_find(parent.value, path), (*children, path.resolve()))
            except ConfigError as error:
                raise ConfigError(f"extends {parent.value}: {error}") from None
        # A section that is null comes first, so that it cannot undo this file's own keys.
        for one in sorted(entries.values(), key=lambda one: one.value is not None):
            # What is left when all lines of a section are made comments must not undo it.
            if not (one.blank and one.key in {*schema.KEYS, *schema.SECTIONS, "host_args"}):
                self.set(one.key, one.value, f"line {one.line}" + f" of {path}" * bool(children))

    def override(self, assignment: str) -> None:
        key, equals, text = assignment.partition("=")
        if not equals or not key:
            raise ConfigError(
                f"{assignment!r} is not an override: write key=value, as in train.steps=20"
            )
        if key == "extends":
            raise ConfigError("extends cannot be an override: write it in a recipe file")
        settings = [(key, None if text in ("null", "~") else text)]
        is_list = key in schema.LISTS and text.startswith("[") and text.endswith("]")
        is_tree = key == schema.BLEND or key not in schema.KEYS
        if is_list or (text.startswith(("{", "[")) and is_tree):
            settings = [entry[:2] for entry in _listed(cast(yaml.Node, _compose(text)), key)]
        for inner, value in settings:
            self.set(inner, value, "on the command line")

    def locate(self, message: str) -> str:
        """A message begins with its key."""
        key = re.match(r"[^\s=:]*", message)
        place = self.places.get(key[0]) if key else None
        return f"{place}: {message}" if place else message


def _split(host_args: str | list[str] | None) -> tuple[str, ...]:
    if not isinstance(host_args, str):
        return tuple(host_args or ())
    try:
        return tuple(shlex.split(host_args))
    except ValueError as error:
        raise ConfigError(f"host_args={host_args!r} cannot be split into words: {error}") from None


def overridden_keys(overrides: Sequence[str]) -> set[str]:
    """Return the dotted keys to which these `overrides` give a value other than null."""
    values = _Values()
    for assignment in overrides:
        values.override(assignment)
    return {key for key, value in values.by_key.items() if value is not None}


def load(
    name: str,
    overrides: Sequence[str] = (),
    complete: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> schema.Recipe:
    """Read and check a recipe.

    Args:
        name: a path, or the name of a bundled recipe.
        overrides: `key=value` words, which replace the file's values.
        complete: gets the values by dotted key, and `host_args` as words, before they are checked.
            It returns them with those that it adds.

    Raises:
        ConfigError: with the file and the line of what is wrong.
    """
    path, values = _find(name), _Values()
    try:
        values.read(path)
        for assignment in overrides:
            values.override(assignment)
        host_args = _split(values.by_key.pop("host_args", None))
        completed = complete(values.by_key | {"host_args": host_args})
        host_args = completed.pop("host_args")
        return build(completed, host_args)
    except ConfigError as error:
        raise ConfigError(f"{name}: {values.locate(str(error))}") from None
