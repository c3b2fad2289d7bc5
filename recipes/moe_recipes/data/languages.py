"""`data.languages`: a parallel corpus for each pair, found by filling in placeholders."""

import contextlib
import dataclasses
import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moe_layers.options import ConfigError
from moe_recipes.data import samples
from moe_recipes.data.blend import BlendCorpus
from moe_recipes.data.corpus import Corpus, Pair
from moe_recipes.data.prepared import VERSION
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import Recipe

_SPLITS = {"files": ("source", "target"), "valid": ("valid_source", "valid_target")}
# A pair's corpus speaks of the keys of a bilingual recipe.
_OWN_KEYS = re.compile(r"\bdata\.(valid_)?(?:source|target)\b")


class Part(NamedTuple):
    """One split of one language pair.

    Attributes:
        split: "train" or "valid".
        source: the source language.
        target: the target language.
        pairs: each holds a source's and a target's tokens, without tags.
    """

    split: str
    source: str
    target: str
    pairs: Iterator[Pair]


def open_corpus(recipe: Recipe, is_read: bool = True, version: int = VERSION) -> Corpus:
    """Return the corpus of any recipe. The arguments are those of `Corpus`."""
    if recipe.data.blend:
        return BlendCorpus(recipe, is_read, version)
    kind = MultilingualCorpus if recipe.data.languages.pairs else Corpus
    return kind(recipe, is_read, version)


def _filled(pattern: str, first: str, second: str, language: str) -> str:
    values = {"pair": f"{first}-{second}", "source": first, "target": second, "language": language}
    return re.sub(r"\{(pair|source|target|language)\}", lambda found: values[found[1]], pattern)


def _exists(name: str) -> bool:
    path = expand_home(name)
    return bool(glob.glob(glob.escape(str(path))) or glob.glob(str(path), recursive=True))  # noqa: PTH207


def _orders(pattern: str, source: str, target: str) -> list[tuple[str, str]]:
    """The order in which the names of a pair's files have its languages; none if it has no file."""
    return [
        order
        for order in ((source, target), (target, source))
        if any(_exists(_filled(pattern, *order, language)) for language in order)
    ][:1]


def _by_wildcards(name: str, paths: list[Path]) -> dict[tuple[str, ...], Path]:
    """Those of `paths` that the glob `name` matches, by what its wildcards stand for."""
    literals = re.split(r"\*\*/|[*?]+|\[.+?\]", str(expand_home(name)))
    matches = (re.fullmatch("(.*)".join(map(re.escape, literals)), str(path)) for path in paths)
    return {match.groups(): Path(match[0]) for match in matches if match}


def _with_own_keys(text: str) -> str:
    return _OWN_KEYS.sub(lambda key: f"data.languages.{'valid' if key[1] else 'files'}", text)


@contextlib.contextmanager
def _naming(pair: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{pair}: {_with_own_keys(str(error))}") from None


class _PairCorpus(Corpus):
    """A bilingual corpus. `source_key` and `target_key` follow the order in the files' names."""

    _marks = 2  # a tag, and the end

    def __init__(self, recipe: Recipe, source: str, target: str, version: int) -> None:
        self.languages, data = (source, target), recipe.data
        names: dict[str, str] = {}
        orders, found_by_key = set(), {}
        for key, sides in _SPLITS.items():
            if patterns := getattr(data.languages, key):
                found = found_by_key[key] = [
                    (pattern, order)
                    for pattern in patterns.split("\n")
                    for order in _orders(pattern, source, target)
                ]
                if not found:
                    first = _filled(patterns.split("\n")[0], source, target, source)
                    raise ConfigError(
                        f"data.languages.{key} names no file for it, such as {first}: check the "
                        "path, or leave the pair out"
                    )
                orders |= {order for _, order in found}
                for side, language in zip(sides, self.languages, strict=True):
                    names[side] = "\n".join(_filled(one, *order, language) for one, order in found)
        if names:
            names |= self._columns(recipe, orders)
        own = dataclasses.replace(data, **names)  # type: ignore[arg-type]
        super().__init__(dataclasses.replace(recipe, data=own), version=version)
        for key, sides in _SPLITS.items():
            for pattern, order in found_by_key.get(key, ()):
                if "{language}" in pattern:
                    self._refuse_strangers(pattern, order, [f"data.{side}" for side in sides])

    def _refuse_strangers(self, pattern: str, order: tuple[str, str], keys: list[str]) -> None:
        """Files are paired in order, and a glob such as `*.{language}` also finds other pairs'."""
        sources, targets = (
            _by_wildcards(_filled(pattern, *order, language), self.files[key])
            for key, language in zip(keys, self.languages, strict=True)
        )
        # If no name is on both sides, the names tell nothing.
        if sources.keys() & targets.keys() and (lone := sources.keys() ^ targets.keys()):
            raise ConfigError(
                f"{(sources | targets)[min(lone)]} matches {pattern}, but has no file of the other "
                "language beside it: put {pair} into the path, or add that file"
            )

    def _columns(self, recipe: Recipe, orders: set[tuple[str, str]]) -> dict[str, str]:
        data = recipe.data
        keys = [data.source_key, data.target_key]
        if any(key and "{language}" not in key for key in keys):
            if len(orders) > 1:
                raise ConfigError(
                    "its files' names have the languages in both orders, so data.source_key could "
                    "be either: rename them, or name the columns by language"
                )
            keys = keys if self.languages in orders else keys[::-1]
        elif "{language}" not in (data.languages.files or "") and data.text_key == "text":
            keys = [key or "{language}" for key in keys]  # one file has both
        return {
            name: (key or data.text_key).replace("{language}", language)
            for name, key, language in zip(
                ("source_key", "target_key"), keys, self.languages, strict=True
            )
            if key or "{language}" in data.text_key
        }

    def _sample_pairs(self) -> Iterator[tuple[str, str]]:
        return samples.pairs(*self.languages)


class MultilingualCorpus(Corpus):
    """The corpora of all pairs, with one tokenizer. Read it through `parts`.

    Its `files` are by pair and key, such as "en-de data.source".
    """

    def __init__(self, recipe: Recipe, is_read: bool = True, version: int = VERSION) -> None:
        super().__init__(recipe, is_read, version)
        self._pairs_corpora: dict[str, _PairCorpus] = {}
        languages = recipe.data.languages
        if not languages.files and (unknown := {*languages.names} - samples.DIGITS.keys()):
            raise ConfigError(
                f"data.languages.files is missing, and the sample text has no {min(unknown)}: "
                f"name your files, or use {', '.join(samples.DIGITS)}"
            )
        for pair in languages.directions if is_read else ():
            source, target = pair.split("-")
            with _naming(pair):
                corpus = self._pairs_corpora[pair] = _PairCorpus(recipe, source, target, version)
            self.files |= {f"{pair} {key}": paths for key, paths in corpus.files.items()}
        if is_read:
            self._refuse_mistaken_patterns()

    def _refuse_mistaken_patterns(self) -> None:
        languages = self._recipe.data.languages
        for key in _SPLITS:
            for pattern in filter(None, (getattr(languages, key) or "").split("\n")):
                if not any(
                    _orders(pattern, *one.languages) for one in self._pairs_corpora.values()
                ):
                    raise ConfigError(
                        f"data.languages.{key}={pattern} names no file for any pair: check the "
                        "path. Its placeholders are {pair}, {source}, {target} and {language}"
                    )
        read_as: dict[tuple[Path, str], str] = {}
        for pair, corpus in self._pairs_corpora.items():
            for key, paths in corpus.files.items():
                language = corpus.languages[key.endswith("target")]
                for path in paths:
                    with _naming(pair):
                        column = corpus._field(key) * (corpus.format_of(key, path) != "text")
                    if (other := read_as.setdefault((path, column), language)) != language:
                        raise ConfigError(
                            f"data.languages: {path} would be read as {other} and as {language}: "
                            "put {language} into its path, or name a table's columns by language"
                        )

    def columns(self) -> dict[str, tuple[str, str]]:
        """Return, by pair, the fields or columns that are read from its tables."""
        return {
            pair: (corpus._field("data.source"), corpus._field("data.target"))
            for pair, corpus in self._pairs_corpora.items()
        }

    def format_of(self, key: str, path: Path) -> str:
        pair, key = key.split()
        with _naming(pair):
            return self._pairs_corpora[pair].format_of(key, path)

    def sources(self) -> Iterator[str]:
        for pair, corpus in self._pairs_corpora.items():
            yield from (f"{pair}: {_with_own_keys(line)}" for line in corpus.sources())

    def check_beginning(self) -> None:
        for pair, corpus in self._pairs_corpora.items():
            with _naming(pair):
                corpus.check_beginning()

    def _texts_by_language(self) -> Iterator[tuple[str, str]]:
        for pair, corpus in self._pairs_corpora.items():
            with _naming(pair):
                for side, text in corpus._texts_by_language():
                    yield corpus.languages[side == "target"], text

    def parts(self) -> Iterator[Part]:
        """Yield each pair's training split and then its held-out one. Exhaust each in turn."""
        for pair, corpus in self._pairs_corpora.items():
            corpus.tokenizer, corpus.progress = self.tokenizer, self.progress
            if self.journals:
                corpus.journals = self.journals._replace(folder=self.journals.folder / pair)
            yield Part("train", *corpus.languages, self._named(pair, corpus.train()))
            yield Part("valid", *corpus.languages, self._named(pair, corpus.valid()))
            self._digest.update(f"{pair} {corpus.fingerprint}".encode())
            for what, count in corpus.notes.items():
                self.notes[f"{_with_own_keys(what)}, in {pair}"] = count
            corpus._held_out = []

    @staticmethod
    def _named(pair: str, items: Iterator[Pair]) -> Iterator[Pair]:
        with _naming(pair):
            yield from items
