"""`data.blend`: corpora with one tokenizer, none of which trains on what another holds out."""

import collections
import contextlib
from collections.abc import Iterator
from pathlib import Path

from moe_layers.options import ConfigError
from moe_recipes.data.corpus import Corpus
from moe_recipes.data.prepared import VERSION
from moe_recipes.data.tokenizers import is_binarized
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import BLEND, Recipe


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Say in which corpus of the blend a `ConfigError` arose."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{BLEND}: in {name}, {error}") from None


def _prefix(name: str) -> Path:
    path = expand_home(name).resolve()
    return path.with_suffix("") if path.suffix in (".bin", ".idx") else path


class BlendCorpus(Corpus):
    """The corpora of a blend. Each is read by itself, once it has been given `tokenizer`.

    Attributes:
        corpora: by name, in the blend's order.
        files: by corpus and key, such as "web data.text".
    """

    def __init__(self, recipe: Recipe, is_read: bool = True, version: int = VERSION) -> None:
        super().__init__(recipe, is_read, version)
        self.corpora: dict[str, Corpus] = {}
        for name, _, own in recipe.corpora:
            with naming(name):
                self.corpora[name] = Corpus(own, is_read, version)
        held_out = (one.files.get("data.valid", ()) for one in self.corpora.values())
        barred = {path.resolve() for paths in held_out for path in paths}
        for name, corpus in self.corpora.items():
            if "data.text" in corpus.files:
                with naming(name):
                    corpus.exclude("data.text", barred, "another corpus's data.valid")
            self.files |= {f"{name} {key}": paths for key, paths in corpus.files.items()}
        if is_read:
            self._refuse_leaks()

    def _refuse_leaks(self) -> None:
        """Which files lie in a held-out end is known only once all have been tokenized."""
        readers = collections.defaultdict(list)
        splits: dict[str, list[Path] | None] = {}  # corpora with the same files have the same end
        prefixes = {}
        for name, corpus in self.corpora.items():
            data = corpus._recipe.data
            paths = [path.resolve() for path in corpus.files.get("data.text", ())]
            paths += [_prefix(data.binarized)] if data.binarized else []
            splits[name] = None if data.valid else paths
            for path in paths:
                readers[path, "" if data.binarized else data.text_key].append(name)
            if data.binarized and data.valid:
                prefixes[_prefix(data.valid)] = name
        for (path, _), (first, *others) in readers.items():
            if path in prefixes:
                raise ConfigError(
                    f"{BLEND}: {prefixes[path]} holds out {path}, and {first} would train on it: "
                    "hold out other data"
                )
            for other in (one for one in others if one != first and splits[one] != splits[first]):
                raise ConfigError(
                    f"{BLEND}: {first} and {other} both read {path}, so one could train on the end "
                    "that the other holds out: give the file to one of them, or give both a `valid`"
                )

    @property
    def tokenizer_size(self) -> int:
        recipe = self._recipe
        if is_binarized(recipe) and not recipe.data.tokenizer and recipe.model.vocab_size:
            return 0  # the data's own numbers: `model.vocab_size` alone says how many there are
        return super().tokenizer_size

    def format_of(self, key: str, path: Path) -> str:
        name, key = key.split()
        with naming(name):
            return self.corpora[name].format_of(key, path)

    def sources(self) -> Iterator[str]:
        for name, corpus in self.corpora.items():
            yield from (f"{name}: {line}" for line in corpus.sources())

    def check_beginning(self) -> None:
        self._check_end_of_document()
        for name, corpus in self.corpora.items():
            with naming(name):
                corpus.check_beginning()

    def _texts_by_language(self) -> Iterator[tuple[str, str]]:
        for name, corpus in self.corpora.items():
            with naming(name):
                yield from ((name, text) for _, text in corpus._texts_by_language())
