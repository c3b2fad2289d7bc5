"""`OUT/data`: the corpus in the host's format, made once for each content."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from moe_layers.kernels.cache import cache_folder
from moe_layers.options import ConfigError
from moe_recipes.data.corpus import Corpus
from moe_recipes.data.languages import MultilingualCorpus
from moe_recipes.data.prepared import MARKER, Prepared, damage_in, describe, with_checksums
from moe_recipes.hosts import Host
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.progress import progress_bar
from moe_recipes.run.resume import SETTINGS_FILE

_SAMPLES, _SAMPLE_BYTES = 64, 1 << 20


def _reading(label: str, files: Iterable[Path]) -> Any:
    size = sum(file.stat().st_size for file in files)
    return progress_bar(label, size, unit="B", unit_scale=True, delay=0.5)


def _checksums(files: list[Path], sampled: bool) -> list[str]:
    """Binarised data is used where it lies, and may be terabytes: evenly spread parts suffice."""
    found = []
    with _reading("checking the corpus", files) as bar:
        for path in files:
            size = path.stat().st_size
            stride = max(_SAMPLE_BYTES, size // _SAMPLES if sampled else 0)
            digest = hashlib.sha256(str(size).encode())
            try:
                with path.open("rb") as file:
                    for start in range(0, size, stride):
                        file.seek(start)
                        digest.update(file.read(_SAMPLE_BYTES))
                        bar.update(min(stride, size - start))
            except OSError as error:
                raise ConfigError(f"{path} cannot be read ({error.strerror}): check it") from None
            found.append(digest.hexdigest())
    return found


def _digest(*facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _key(host: Host, corpus: Corpus, recipe: Recipe) -> str:
    data, files = recipe.data, corpus.files
    checksums = functools.cache(lambda *paths: _checksums([*paths], False))  # pairs share files
    contents = {
        key: ([corpus.format_of(key, path) for path in paths], checksums(*paths))
        for key, paths in files.items()
    }
    fields: tuple[Any, ...] = (data.text_key, data.source_key, data.target_key)
    if isinstance(corpus, MultilingualCorpus):
        fields += (corpus.columns(),)
    tokenizer = data.train_tokenizer or [
        hashlib.sha256(content).digest() for content in corpus.tokenizer.files.values()
    ]
    sizes = (data.sequence_length, corpus.batch_tokens, host.vocab_size(recipe, corpus))
    is_own = data.languages.files or {"data.text", "data.source"} & files.keys()
    sample = None if is_own else sys.version
    return _digest(
        corpus.version, recipe.host, recipe.translates, contents, sample, fields, tokenizer, sizes
    )


def _pointer(key: str) -> Path:
    """The cache only says which run holds this data, so deleting runs frees all their space."""
    return cache_folder() / "prepared" / key


def _whole(folder: Path, key: str) -> Prepared | None:
    """What `folder` says about itself, if it holds this data and every byte is as it was."""
    if (made := describe(folder)).key != key or not made.checksums:
        return None
    if damage := damage_in(folder, made):
        print(f"data: {damage}, so the data is prepared again", file=sys.stderr)
    return None if damage else made


def _reuse(key: str, draft: Path) -> Prepared | None:
    try:
        other = Path(_pointer(key).read_text(errors="replace"))
        if other.parent == draft.absolute().parent or not (found := _whole(other, key)):
            return None
        for file in (other / name for name in found.checksums or ()):
            try:
                (draft / file.name).hardlink_to(file)
            except OSError:
                shutil.copyfile(file, draft / file.name)
    except OSError:
        for file in draft.iterdir():
            file.unlink()
        return None
    print(f"data: the same corpus was prepared in {other}, and is reused", file=sys.stderr)
    return found


def _save_tokenizer(corpus: Corpus, folder: Path) -> None:
    for name, content in corpus.tokenizer.files.items():
        (folder / name).write_bytes(content)


def _write(host: Host, corpus: Corpus, recipe: Recipe, key: str, draft: Path) -> Prepared:
    write = host.write_pairs if recipe.translates else host.write_text
    vocab_size = host.vocab_size(recipe, corpus)
    files = [file for paths in corpus.files.values() for file in paths]
    _save_tokenizer(corpus, draft)  # first, since training one reads the corpus too
    with _reading("preparing the corpus", files) as bar:
        corpus.progress = bar.update
        if isinstance(corpus, MultilingualCorpus):
            host.write_languages(corpus.parts(), draft, recipe.data.languages.names, vocab_size)
        else:
            write(corpus.train(host.keeps_documents), draft / "train", vocab_size)
            write(corpus.valid(), draft / "valid", vocab_size)
    notes = tuple(f"{count} {what}" for what, count in corpus.notes.items())
    repeated = corpus.repeated and not recipe.data.valid
    made = Prepared(key, corpus.fingerprint, repeated, left_out=notes, version=corpus.version)
    return with_checksums(made, draft)


def _binarized_fingerprint(host: Host, recipe: Recipe) -> str:
    return _digest(_checksums(host.binarized_files(recipe), True))[:16]


def require_whole_data(recipe: Recipe) -> None:
    """Refuse a run whose held-out data, dictionary or tokenizer is damaged."""
    if damage := damage_in(recipe.prepared, describe(recipe.prepared), skipping=("train",)):
        raise ConfigError(f"{damage}: run `moe-layers prepare` with the run's recipe")


def require_same_data(host: Host, recipe: Recipe) -> None:
    """Refuse a run whose binarised data, which lies outside its folder, has moved or changed."""
    if not (made := describe(recipe.prepared)).binarized:
        return
    data = dataclasses.replace(recipe.data, binarized=made.binarized, valid=made.valid)
    try:
        found = _binarized_fingerprint(host, dataclasses.replace(recipe, data=data))
    except ConfigError:
        found = None
    if found != made.fingerprint:
        paths = " and ".join(filter(None, [made.binarized, made.valid]))
        raise ConfigError(
            f"the data of {recipe.out}, {paths}, "
            f"has {'changed' if found else 'gone'}: put it back, or run `moe-layers prepare` with "
            "the run's recipe and data.binarized at its new place"
        )


def _link_binarized(host: Host, corpus: Corpus, recipe: Recipe, draft: Path) -> Prepared:
    fingerprint = _binarized_fingerprint(host, recipe)
    _save_tokenizer(corpus, draft)
    paths = (recipe.data.binarized, recipe.data.valid)
    binarized, valid = (path and str(expand_home(path).absolute()) for path in paths)
    made = Prepared("", fingerprint, False, binarized, valid, version=corpus.version)
    return with_checksums(made, draft)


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


def prepare(
    host: Host, corpus: Corpus, recipe: Recipe, approve: Callable[[str], Any] = str
) -> Prepared:
    """Fill `recipe.prepared`, unless it holds this data, undamaged. It is replaced all at once.

    Args:
        host: writes the tokens in its own format.
        corpus: the recipe's corpus, not yet read.
        recipe: the run.
        approve: gets the tokens' fingerprint, and may raise to keep the earlier data.

    Returns:
        The description that is stored with the data.
    """
    folder, draft = recipe.prepared, recipe.folder / ".data-draft"
    _refuse_foreign(host, recipe)
    for line in corpus.sources():
        print(f"data: {line}", file=sys.stderr)
    key = "" if recipe.data.binarized else _key(host, corpus, recipe)
    if key and (made := _whole(folder, key)):
        approve(made.fingerprint)
        for cache in host.data_caches:
            shutil.rmtree(folder / cache, ignore_errors=True)
        return made
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        if key:
            made = _reuse(key, draft) or _write(host, corpus, recipe, key, draft)
        else:
            made = _link_binarized(host, corpus, recipe, draft)
        approve(made.fingerprint)
        _refuse_foreign(host, recipe, draft)
        (draft / MARKER).write_text(json.dumps(made._asdict()))
        if folder.exists():
            folder.rename(draft / ".replaced")
        draft.rename(folder)
    except OSError as error:
        raise ConfigError(f"{folder} cannot be written ({error}): free space there") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(folder / ".replaced", ignore_errors=True)
    for note in made.left_out:
        print(f"data: left out {note}", file=sys.stderr)
    if key:
        with contextlib.suppress(OSError):  # the cache only saves work
            _pointer(key).parent.mkdir(parents=True, exist_ok=True)
            _pointer(key).write_text(str(folder.absolute()))
    return made
