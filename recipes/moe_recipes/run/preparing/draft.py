"""`OUT/.data-draft`: the data that is being made, and what a stopped run leaves for the next."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from moe_layers.options import ConfigError
from moe_recipes.data.corpus import Corpus
from moe_recipes.data.prepared import Prepared
from moe_recipes.data.tokenizing.journal import Journals
from moe_recipes.hosts import Host
from moe_recipes.recipe.schema import BLEND_FOLDER, Recipe
from moe_recipes.run.preparing import writing

_ALONE = "-"  # no corpus of a blend has this name


class Draft:
    """Leave its context by an exception, and only what the next start can use is kept.

    Attributes:
        data: becomes `OUT/data`, and is of no use until then.
        corpora: holds each finished corpus of a blend, until all are.
        tokenizers: holds a tokenizer that was trained.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._root = root = recipe.folder / ".data-draft"
        self.data, self.corpora = root / "data", root / "corpora"
        self.tokenizers, self._tokens = root / "tokenizers", root / "tokens"

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        shutil.rmtree(self.data if kind else self._root, ignore_errors=True)
        for folder, _folders, _files in os.walk(self._root, topdown=False):
            with contextlib.suppress(OSError):
                Path(folder).rmdir()
        if kind and self._root.exists():
            print(f"data: the next start goes on with the work in {self._root}", file=sys.stderr)

    @contextlib.contextmanager
    def discarded_if_refused(self) -> Iterator[None]:
        """Data that the run may not use is of no use to the next start either."""
        try:
            yield
        except ConfigError:
            shutil.rmtree(self._root, ignore_errors=True)
            raise

    def begin(self) -> Path:
        """Return `data`, empty."""
        shutil.rmtree(self.data, ignore_errors=True)
        self.data.mkdir(parents=True)
        return self.data

    def write(
        self, host: Host, corpus: Corpus, recipe: Recipe, key: str, checksums: dict[Path, str]
    ) -> Prepared:
        """Fill `data` with one corpus, and return its description.

        Args:
            host: writes the tokens in its own format.
            corpus: not yet read.
            recipe: has that corpus as its only data.
            key: the data's. It is empty for binarised data.
            checksums: of the corpus's files.
        """
        folder = self.begin()
        if not key:
            return writing.link_binarized(host, corpus, recipe, folder)
        if made := writing.reuse(key, folder, recipe.prepared):
            return made
        if recipe.data.train_tokenizer and not recipe.corpus_name:
            writing.train_tokenizer_once(corpus, recipe, self.tokenizers, key)
        corpus.journals = Journals(self._tokens / (recipe.corpus_name or _ALONE), checksums)
        return writing.write_tokens(host, corpus, recipe, key, folder)

    def keep(self, name: str, made: Prepared) -> None:
        """Move `data`, which `made` describes, to `corpora / name`."""
        writing.mark(self.data, made)
        shutil.rmtree(self.corpora / name, ignore_errors=True)
        self.corpora.mkdir(exist_ok=True)
        self.data.rename(self.corpora / name)
        shutil.rmtree(self._tokens / name, ignore_errors=True)

    def gather(self, folders: dict[str, Path]) -> None:
        """Leave in `corpora` the `folders` of a blend, by name, and no others."""
        self.corpora.mkdir(exist_ok=True)
        for other in [one for one in self.corpora.iterdir() if one != folders.get(one.name)]:
            shutil.rmtree(other)
        for name, folder in folders.items():
            folder.rename(self.corpora / name)

    def replace(self, folder: Path, is_blend: bool = False) -> None:
        """Put `data` in the place of `folder`. If it `is_blend`, `corpora` follows."""
        shutil.rmtree(replaced := self._root / "replaced", ignore_errors=True)
        if folder.exists():
            folder.rename(replaced)
        self.data.rename(folder)
        if is_blend:  # last, so that a stop at any moment loses no corpus
            self.corpora.replace(folder / BLEND_FOLDER)
