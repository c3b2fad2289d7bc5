"""What prepared data is known by: the content of its files, and the settings that shape it."""

import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from moe_layers.options import ConfigError
from moe_recipes.data.corpus import Corpus
from moe_recipes.data.languages import MultilingualCorpus
from moe_recipes.hosts import Host
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.progress import progress_bar

_SAMPLES, _SAMPLE_BYTES = 64, 1 << 20


def reading(label: str, files: Iterable[Path]) -> Any:
    """Return a progress bar over the bytes of `files`."""
    size = sum(file.stat().st_size for file in files)
    return progress_bar(label, size, unit="B", unit_scale=True, delay=0.5)


def _checksums(files: list[Path], sampled: bool) -> list[str]:
    """Binarised data is used where it lies, and may be terabytes: evenly spread parts suffice."""
    found = []
    with reading("checking the corpus", files) as bar:
        for path in files:
            size = path.stat().st_size
            stride = max(_SAMPLE_BYTES, size // _SAMPLES if sampled else 0)
            checksum = hashlib.sha256(str(size).encode())
            try:
                with path.open("rb") as file:
                    for start in range(0, size, stride):
                        file.seek(start)
                        checksum.update(file.read(_SAMPLE_BYTES))
                        bar.update(min(stride, size - start))
            except OSError as error:
                raise ConfigError(f"{path} cannot be read ({error.strerror}): check it") from None
            found.append(checksum.hexdigest())
    return found


def checksums_of(corpus: Corpus) -> dict[Path, str]:
    """Read each of the corpus's files once, and return its checksum."""
    files = [*dict.fromkeys(path for paths in corpus.files.values() for path in paths)]
    return dict(zip(files, _checksums(files, False), strict=True))


def digest(*facts: Any) -> str:
    """Return a checksum of `facts`, as they print."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def contents_of(corpus: Corpus, checksums: dict[Path, str]) -> dict[str, Any]:
    """Return, by key, the formats and the `checksums` of the files of `corpus`."""
    return {
        key: ([corpus.format_of(key, path) for path in paths], [checksums[one] for one in paths])
        for key, paths in corpus.files.items()
    }


def key_of(host: Host, corpus: Corpus, recipe: Recipe, checksums: dict[Path, str]) -> str:
    """Return the `Prepared.key` of a `corpus` of text, whose files have these `checksums`."""
    data, contents = recipe.data, contents_of(corpus, checksums)
    fields: tuple[Any, ...] = (data.text_key, data.source_key, data.target_key)
    if isinstance(corpus, MultilingualCorpus):
        fields += (corpus.columns(),)
    tokenizer: Any
    if data.train_tokenizer and not recipe.corpus_name:  # its own text decides the tokenizer
        tokenizer = data.train_tokenizer
        fields += (data.end_of_document,) if data.end_of_document else ()
    else:
        tokenizer = [hashlib.sha256(one).digest() for one in corpus.tokenizer.files.values()]
    batch = None if recipe.corpus_name else corpus.batch_tokens
    sizes = (data.sequence_length, batch, host.vocab_size(recipe, corpus))
    is_own = data.languages.files or {"data.text", "data.source"} & corpus.files.keys()
    sample = None if is_own else sys.version
    return digest(
        corpus.version, recipe.host, recipe.translates, contents, sample, fields, tokenizer, sizes
    )


def binarized_fingerprint(host: Host, recipe: Recipe) -> str:
    """Return the `Prepared.fingerprint` of `recipe.data.binarized`."""
    return digest(_checksums(host.binarized_files(recipe), True))[:16]
