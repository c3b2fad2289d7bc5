"""`data.blend` as users write it, brought into one form."""

import itertools
import json
import math
import re
import shlex
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from moe_layers.options import ConfigError, suggest
from moe_recipes.recipe.schema import BLEND, CORPUS_KEYS, KEYS, PATH_LISTS

_MOST_CORPORA = 4096
_NAME = re.compile(r"\w[\w.-]{0,63}")  # it names a folder and a metric
_FORMS = "write {web/: 0.7, books/: 0.3}, or {web: {text: web/, weight: 0.7}, ...}"


def as_json(written: Any) -> str:
    """Return the blend as JSON: by each corpus's name, its weight and its own `data.*` keys.

    Args:
        written: a mapping of paths to weights, or of names to corpora; a list of corpora; weights
            and paths in turn, as Megatron takes them; or what this function returned.
    """
    corpora: dict[str, dict[str, Any]] = {}
    for given in itertools.islice(_corpora(written), _MOST_CORPORA + 1):
        corpus = _checked(given)
        name = given.get("name") or _name_for(corpus, corpora)
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ConfigError(
                f"{BLEND}: {name!r} is no name: use up to 64 letters, digits, _ . and -"
            )
        if name.casefold() in map(str.casefold, corpora):
            raise ConfigError(f"{BLEND}: two corpora are named {name}: rename one")
        corpora[name] = corpus
    if not 0 < len(corpora) <= _MOST_CORPORA:
        raise ConfigError(f"{BLEND} must have 1 to {_MOST_CORPORA} corpora: {_FORMS}")
    return json.dumps(corpora, ensure_ascii=False)


def _corpora(written: Any) -> Iterator[dict[str, Any]]:
    try:
        if isinstance(written, str):
            written = json.loads(written) if written.startswith("{") else shlex.split(written)
    except ValueError as error:
        raise ConfigError(f"{BLEND} cannot be read ({error}): {_FORMS}") from None
    if isinstance(written, dict):
        for key, value in written.items():
            is_named = isinstance(value, dict)
            yield {"name": key} | value if is_named else {"text": key, "weight": value}
    elif all(isinstance(item, dict) for item in written):
        yield from written
    elif len(written) % 2 == 0:
        yield from ({"weight": w, "text": t} for w, t in zip(*[iter(written)] * 2, strict=True))
    else:
        raise ConfigError(f"{BLEND} needs a weight for each corpus: {_FORMS}")


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    known = ("name", "weight", *CORPUS_KEYS)
    for key in (key for key in given if key not in known):
        raise ConfigError(f"{BLEND}: {key} is not a key of a corpus: {suggest(key, known)}")
    corpus = {}
    for key in (key for key in CORPUS_KEYS if given.get(key) is not None):
        value = given[key]
        if f"data.{key}" in PATH_LISTS and isinstance(value, list):
            value = "\n".join(value) if all(isinstance(one, str) for one in value) else value
        corpus[key] = KEYS[f"data.{key}"].check(value, f"{BLEND}: {key}")
        if not value:
            raise ConfigError(f"{BLEND}: {key} is empty: give it a value, or leave it out")
    if ("text" in corpus) == ("binarized" in corpus):
        raise ConfigError(f"{BLEND}: give each corpus either text or binarized: {_FORMS}")
    try:
        weight = float(given.get("weight"))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        weight = math.nan
    if not 0 < weight < 1e300:
        raise ConfigError(
            f"{BLEND}: the weight of {_first_path(corpus)} is {given.get('weight')!r}: "
            f"use a number above 0, and {_FORMS}"
        )
    return {"weight": weight} | corpus


def _first_path(corpus: dict[str, Any]) -> str:
    return str(corpus.get("text") or corpus["binarized"]).partition("\n")[0]


def _name_for(corpus: dict[str, Any], taken: dict[str, Any]) -> str:
    """The path's last part that is no pattern, without its suffixes."""
    parts = [part for part in PurePath(_first_path(corpus)).parts if not re.search(r"[*?]", part)]
    stems = (re.sub(r"\W+", "_", part.partition(".")[0]).strip("_") for part in reversed(parts))
    stem, used = next(filter(None, stems), "corpus")[:56], {*map(str.casefold, taken)}
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name.casefold() not in used)
