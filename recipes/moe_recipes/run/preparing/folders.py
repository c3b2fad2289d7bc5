"""Replace `OUT/data`, all at once, unless it holds the recipe's data already."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_layers.options import ConfigError
from moe_recipes.data.blend import BlendCorpus
from moe_recipes.data.corpus import Corpus
from moe_recipes.data.prepared import MARKER, Prepared, describe
from moe_recipes.hosts import Host
from moe_recipes.recipe.schema import BLEND_FOLDER, Recipe
from moe_recipes.run.preparing import blend, keys, writing
from moe_recipes.run.preparing.draft import Draft
from moe_recipes.run.resume import SETTINGS_FILE

Approve = Callable[[str], Any]


def _refuse_foreign(host: Host, recipe: Recipe, draft: Path | None = None) -> None:
    """Data that has lost its marker is ours if it lies in a run, and all its names are ours."""
    folder = recipe.prepared
    if (folder / MARKER).exists() or not folder.exists():
        return
    names = {file.name for file in folder.iterdir()}
    if (recipe.folder / SETTINGS_FILE).exists():
        names -= {file.name for file in (draft or folder).iterdir()}
        names -= {Path(cache).parts[0] for cache in host.data_caches}
    if names:
        raise ConfigError(f"{folder} holds files that are not ours: use another `out`")


def _remove_caches(host: Host, folder: Path) -> None:
    for cache in host.data_caches:
        shutil.rmtree(folder / cache, ignore_errors=True)


def _prepare_one(
    host: Host, corpus: Corpus, recipe: Recipe, draft: Draft, approve: Approve
) -> Prepared:
    folder, checksums = recipe.prepared, keys.checksums_of(corpus)
    key = "" if recipe.data.binarized else keys.key_of(host, corpus, recipe, checksums)
    if key and (made := writing.whole(folder, key)):
        approve(made.fingerprint)
        _remove_caches(host, folder)
        return made
    made = draft.write(host, corpus, recipe, key, checksums)
    with draft.discarded_if_refused():
        approve(made.fingerprint)
        _refuse_foreign(host, recipe, draft.data)
    writing.mark(draft.data, made)
    draft.replace(folder)
    for note in made.left_out:
        print(f"data: left out {note}", file=sys.stderr)
    if key:
        writing.remember(key, folder)
    return made


def _prepare_blend(
    host: Host, corpus: BlendCorpus, recipe: Recipe, draft: Draft, approve: Approve
) -> Prepared:
    made, folders = blend.write(host, corpus, recipe, draft)
    (draft.data / BLEND_FOLDER).mkdir()
    with draft.discarded_if_refused():
        approve(made.fingerprint)
        blend.check_change(corpus, recipe, made)
        _refuse_foreign(host, recipe, draft.data)
    writing.mark(draft.data, made)
    draft.gather(folders)
    draft.replace(recipe.prepared, is_blend=True)
    for _, _, own in recipe.corpora:
        _remove_caches(host, own.prepared)
        if key := describe(own.prepared).key:
            writing.remember(key, own.prepared)
    return made


def prepare(host: Host, corpus: Corpus, recipe: Recipe, approve: Approve = str) -> Prepared:
    """Fill `recipe.prepared`, unless it holds this data, undamaged. It is replaced all at once.

    Args:
        host: writes the tokens in its own format.
        corpus: the recipe's corpus, not yet read.
        recipe: the run.
        approve: gets the tokens' fingerprint, and may raise to keep the earlier data.

    Returns:
        The description that is stored with the data.
    """
    _refuse_foreign(host, recipe)
    for line in corpus.sources():
        print(f"data: {line}", file=sys.stderr)
    try:
        with Draft(recipe) as draft:
            if not isinstance(corpus, BlendCorpus):
                return _prepare_one(host, corpus, recipe, draft, approve)
            made = _prepare_blend(host, corpus, recipe, draft, approve)
    except OSError as error:
        raise ConfigError(
            f"{recipe.prepared} cannot be written ({error}): free space there"
        ) from None
    for line in blend.epochs(host, recipe):
        print(f"data: {line}", file=sys.stderr)
    return made
