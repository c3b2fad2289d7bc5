"""One corpus, written into one folder: tokenized, taken from another run, or only described."""

import contextlib
import hashlib
import json
import shutil
import sys
from pathlib import Path

from moe_layers.kernels.cache import cache_folder
from moe_recipes.data.corpus import Corpus
from moe_recipes.data.languages import MultilingualCorpus
from moe_recipes.data.prepared import MARKER, Prepared, damage_in, describe, with_checksums
from moe_recipes.data.tokenizers import SentencePiece, with_stated_end
from moe_recipes.hosts import Host
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.preparing.keys import binarized_fingerprint, reading


def _pointer(key: str) -> Path:
    """The cache only says which run holds this data, so deleting runs frees all their space."""
    return cache_folder() / "prepared" / key


def remember(key: str, folder: Path) -> None:
    """Let other runs find the data of `key` in `folder`."""
    with contextlib.suppress(OSError):  # the cache only saves work
        _pointer(key).parent.mkdir(parents=True, exist_ok=True)
        _pointer(key).write_text(str(folder.absolute()))


def whole(folder: Path, key: str) -> Prepared | None:
    """Return what `folder` says about itself, if it holds the data of `key`, undamaged."""
    if (made := describe(folder)).key != key or not made.checksums:
        return None
    if damage := damage_in(folder, made):
        print(f"data: {damage}, so the data is prepared again", file=sys.stderr)
    return None if damage else made


def reuse(key: str, draft: Path, own: Path) -> Prepared | None:
    """Fill `draft` from a folder that holds the data of `key`, if there is one other than `own`."""
    try:
        other = Path(_pointer(key).read_text(errors="replace"))
        if other == own.absolute() or not (found := whole(other, key)):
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


def train_tokenizer_once(corpus: Corpus, recipe: Recipe, folder: Path, key: str) -> None:
    """Give `corpus` the tokenizer that a stopped run left in `folder` for `key`, or leave one."""
    for file in folder.glob(f"{key}-*"):
        if file.name.endswith(hashlib.sha256(model := file.read_bytes()).hexdigest()):
            corpus.tokenizer = with_stated_end(SentencePiece(model), recipe)
            return
    model = corpus.tokenizer.files[SentencePiece.FILE]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{key}-{hashlib.sha256(model).hexdigest()}").write_bytes(model)


def save_tokenizer(corpus: Corpus, folder: Path) -> None:
    """Write the files of the tokenizer of `corpus` into `folder`."""
    for name, content in corpus.tokenizer.files.items():
        (folder / name).write_bytes(content)


def mark(folder: Path, made: Prepared) -> None:
    """Declare `folder` finished, with the description `made`."""
    (folder / MARKER).write_text(json.dumps(made._asdict()))


def write_tokens(host: Host, corpus: Corpus, recipe: Recipe, key: str, draft: Path) -> Prepared:
    """Let `host` write both splits of `corpus` into `draft`, and return their description."""
    write = host.write_pairs if recipe.translates else host.write_text
    vocab_size = host.vocab_size(recipe, corpus)
    files = [file for paths in corpus.files.values() for file in paths]
    save_tokenizer(corpus, draft)
    with reading(f"preparing {recipe.corpus_name or 'the corpus'}", files) as bar:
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


def link_binarized(host: Host, corpus: Corpus, recipe: Recipe, draft: Path) -> Prepared:
    """Write only the tokenizer into `draft`, and return a description that points to the data."""
    fingerprint = binarized_fingerprint(host, recipe)
    save_tokenizer(corpus, draft)
    paths = (recipe.data.binarized, recipe.data.valid)
    binarized, valid = (path and str(expand_home(path).absolute()) for path in paths)
    made = Prepared("", fingerprint, False, binarized, valid, version=corpus.version)
    return with_checksums(made, draft)
