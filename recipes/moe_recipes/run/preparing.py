"""`OUT/data`: the corpus in the host's format, made once for each content."""

import contextlib
import dataclasses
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
from moe_recipes.data.json_lines import is_json_lines
from moe_recipes.data.prepared import MARKER, Prepared, describe
from moe_recipes.hosts import Host
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.progress import progress_bar

_VERSION = 1  # of how text becomes tokens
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
    contents = {
        key: list(zip(map(is_json_lines, paths), _checksums(paths, False), strict=True))
        for key, paths in files.items()
    }
    tokenizer = [hashlib.sha256(content).digest() for content in corpus.tokenizer.files.values()]
    sizes = (data.sequence_length, corpus.batch_tokens, host.vocab_size(recipe, corpus))
    sample = None if {"data.text", "data.source"} & files.keys() else sys.version
    return _digest(
        _VERSION, recipe.host, recipe.translates, contents, sample, data.text_key, tokenizer, sizes
    )


def _pointer(key: str) -> Path:
    """The cache only says which run holds this data, so deleting runs frees all their space."""
    return cache_folder() / "prepared" / key


def _reuse(key: str, draft: Path) -> Prepared | None:
    try:
        other = Path(_pointer(key).read_text())
        if (found := describe(other)).key != key:
            return None
        for file in (file for file in other.iterdir() if file.is_file() and file.name != MARKER):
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
    with _reading("preparing the corpus", files) as bar:
        corpus.progress = bar.update
        write(corpus.train(), draft / "train", vocab_size)
        write(corpus.valid(), draft / "valid", vocab_size)
    _save_tokenizer(corpus, draft)
    notes = tuple(f"{count} {what}" for what, count in corpus.notes.items())
    return Prepared(
        key, corpus.fingerprint, corpus.repeated and not recipe.data.valid, left_out=notes
    )


def _binarized_fingerprint(host: Host, recipe: Recipe) -> str:
    return _digest(_checksums(host.binarized_files(recipe), True))[:16]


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
    return Prepared("", fingerprint, False, binarized, valid)


def prepare(
    host: Host, corpus: Corpus, recipe: Recipe, approve: Callable[[str], Any] = str
) -> Prepared:
    """Fill `recipe.prepared`, unless it holds this data already. It is replaced all at once.

    Args:
        host: writes the tokens in its own format.
        corpus: the recipe's corpus, not yet read.
        recipe: the run.
        approve: gets the tokens' fingerprint, and may raise to keep the earlier data.

    Returns:
        The description that is stored with the data.
    """
    folder, draft = recipe.prepared, recipe.folder / ".data-draft"
    if not (folder / MARKER).exists() and folder.exists() and any(folder.iterdir()):
        raise ConfigError(f"{folder} holds files that are not ours: use another `out`")
    key = "" if recipe.data.binarized else _key(host, corpus, recipe)
    if key and (made := describe(folder)).key == key:
        approve(made.fingerprint)
        return made
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        if key:
            made = _reuse(key, draft) or _write(host, corpus, recipe, key, draft)
        else:
            made = _link_binarized(host, corpus, recipe, draft)
        approve(made.fingerprint)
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
