"""A recipe's corpus as streams of tokens, with a part held out."""

import collections
import contextlib
import filecmp
import functools
import hashlib
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moe_layers.options import ConfigError, value_at
from moe_recipes import text_files
from moe_recipes.data import samples
from moe_recipes.data.documents import DocumentEnds
from moe_recipes.data.documents import Tokens as Tokens
from moe_recipes.data.prepared import VERSION
from moe_recipes.data.readers import datasets, formats
from moe_recipes.data.tokenizers import (
    Bytes,
    Tokenizer,
    end_of_document,
    is_binarized,
    open_tokenizer,
    with_stated_end,
)
from moe_recipes.data.tokenizing import parallel
from moe_recipes.data.tokenizing.journal import Journal, Journals
from moe_recipes.data.tokenizing.training import train_sentencepiece
from moe_recipes.recipe.paths import find_files
from moe_recipes.recipe.schema import PATH_LISTS, Recipe

HELD_OUT_SHARE, MOST_HELD_OUT_TOKENS, _MOST_HELD_OUT_PAIRS = 0.05, 1 << 20, 2000
_HELD_OUT_KEYS = {
    "data.text": "data.valid",
    "data.source": "data.valid_source",
    "data.target": "data.valid_target",
}
_BEGINNING_CHARACTERS = 1 << 18
_MOST_REPEATED_TOKENS = 1 << 25
_MOST_NAMES = 8
_PAIR_OF_SENTENCES = re.compile(r".*(\t| \|\|\| )")

Pair = tuple[Sequence[int], Sequence[int]]


def regroup(runs: Iterable[Tokens], size: int) -> Iterator[Tokens]:
    """Yield the same stream of tokens in arrays of `size`. The last may be shorter."""
    waiting, count = [], 0
    for run in runs:
        waiting.append(run)
        if (count := count + len(run)) >= size:
            joined, whole = np.concatenate(waiting), count - count % size
            yield from joined[:whole].reshape(-1, size)
            waiting, count = [joined[whole:]], count - whole
    if count:
        yield np.concatenate(waiting)


def _listed(files: list[Path], noun: str) -> str:
    names = ", ".join(map(str, files[:_MOST_NAMES])) + ", ..." * (len(files) > _MOST_NAMES)
    return f"{len(files)} {noun}{'s' * (len(files) > 1)}: {names}"


class Corpus:
    """A recipe's text files, tokenized as they are read. Exhaust `train()` before `valid()`.

    Args:
        recipe: names the files and the tokenizer. Making a corpus only finds the files.
        is_read: False for a plan or a dry run, whose files need not be on this machine.
        version: the `prepared.VERSION` with which the run began.

    Attributes:
        files: the files that each key, such as "data.text", names.
        journals: if set, tokens are recorded there as they are made, and never made twice.
        notes: how many items were left out, by reason.
        repeated: whether the text was so short that it was repeated.
    """

    _marks = 1  # the tokens that a host adds to a sentence: its end

    def __init__(self, recipe: Recipe, is_read: bool = True, version: int = VERSION) -> None:
        self._recipe, self.is_read, self.version = recipe, is_read, version
        self._not_data: list[Path] = []
        self.files = {
            key: self._find(key, names)
            for key in PATH_LISTS
            if (names := value_at(recipe, key)) and is_read and not recipe.data.binarized
        }
        self.progress: text_files.Progress = int
        self.journals: Journals | None = None
        self.notes: collections.Counter[str] = collections.Counter()
        self.repeated = False
        self._held_out: list[Any] = []
        self._digest = hashlib.sha256()
        self._formats: dict[Path, str] = {}
        self._ends: DocumentEnds | None = None
        for key, held_out in _HELD_OUT_KEYS.items():
            if key in self.files and held_out in self.files:
                # A folder often holds both its training and its validation text.
                self.exclude(key, {path.resolve() for path in self.files[held_out]}, held_out)
        data = recipe.data
        is_unused = data.end_of_document and not data.mask_documents and is_binarized(recipe)
        if is_unused and not recipe.corpus_name:
            raise ConfigError(
                "data.end_of_document has no effect on binarised data without "
                "data.mask_documents: set it to null"
            )

    def _find(self, key: str, names: str) -> list[Path]:
        if self.version == 1:
            return find_files(key, names, self._recipe.folder)
        files = find_files(key, names, self._recipe.folder, self._not_data)
        for shard in datasets.missing(files):
            raise ConfigError(f"{key}: its state.json lists {shard}, which is missing: copy it")
        self._not_data += (others := datasets.bookkeeping(files))
        if not (files := [*itertools.filterfalse({*others}.__contains__, files)]):
            raise ConfigError(f"{key}={names}: it holds no data: give a data set's whole folder")
        return files

    def exclude(self, key: str, barred: set[Path], held_out: str) -> None:
        """Leave the `barred` files, which the key `held_out` names, out of those of `key`."""
        kept = [path for path in self.files[key] if path.resolve() not in barred]
        if not kept:
            raise ConfigError(
                f"{held_out} holds all of {key}, which leaves nothing to train on: "
                "give other files, or null to hold out the corpus's end"
            )
        if count := len(self.files[key]) - len(kept):
            self.notes[f"files of {key} that are in {held_out}"] = count
        self.files[key] = kept

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The recipe's tokenizer, which is loaded or trained on first use."""
        if pieces := self._recipe.data.train_tokenizer:
            trained = train_sentencepiece(self._texts_by_language(), pieces)
            return with_stated_end(trained, self._recipe)
        return with_stated_end(open_tokenizer(self._recipe.data.tokenizer), self._recipe)

    @property
    def tokenizer_size(self) -> int:
        """The most ids that `tokenizer` can have. Asking trains none."""
        return self._recipe.data.train_tokenizer or self.tokenizer.size

    def _texts_by_language(self) -> Iterator[tuple[str, str]]:
        """The training text, in pieces. Each comes with a name for its language."""
        if not self._recipe.translates:
            blocks = itertools.chain.from_iterable(self._documents("data.text"))
            return (("", block) for block in blocks)
        pairs = self._sentences("data.source", "data.target", counting=False)
        return (one for pair in pairs for one in zip(("source", "target"), pair, strict=True))

    @property
    def fingerprint(self) -> str:
        """A checksum of the tokens that have been read so far."""
        return self._digest.hexdigest()[:16]

    @property
    def batch_tokens(self) -> int:
        """The number of tokens in one step, over all ranks."""
        return self._recipe.microbatch_tokens * self._recipe.train.micro_batches

    def format_of(self, key: str, path: Path) -> str:
        """Return the format in which `path`, one of the files of `key`, is read."""
        stated = self._recipe.data.format
        if self.version == 1:
            return stated or formats.format_in_0_1(path)
        if path not in self._formats:
            with self._naming(key, path):
                self._formats[path] = formats.format_of(path, stated, self._field(key))
        return self._formats[path]

    def _field(self, key: str) -> str:
        return str(getattr(self._recipe.data, formats.field_key(self._recipe.data, key)))

    def sources(self) -> Iterator[str]:
        """Yield lines that say which files are read, in which format, and which are not."""
        for key, paths in self.files.items():
            by_format = collections.defaultdict(list)
            for path in paths:
                by_format[self.format_of(key, path)].append(path)
            for format, files in by_format.items():
                part = "" if format == "text" else f"{self._field(key)!r} of "
                yield f"{key} reads {part}{_listed(files, f'{formats.NAMES[format]} file')}"
        if self._not_data:
            names = _listed([*dict.fromkeys(self._not_data)], "file")
            yield f"left out, as hidden or a README or the like, {names}"
        if self._recipe.data.mask_documents and not self._recipe.data.binarized:
            first, *others = self.files.get("data.text", [None])
            if not others and (first is None or self.format_of("data.text", first) == "text"):
                yield (
                    "a plain text file is one document, so data.mask_documents masks nothing: give "
                    "a file for each document, or JSON Lines or a table"
                )

    def _check_end_of_document(self) -> None:
        data = self._recipe.data
        is_needed = data.mask_documents and not is_binarized(self._recipe)
        if is_needed or data.end_of_document not in (None, "none"):
            end_of_document(self._recipe)

    def check_beginning(self) -> None:
        """Refuse a corpus that is wrong from its first lines on, before anything is loaded."""
        if not self._recipe.corpus_name:
            self._check_end_of_document()
        for keys in (("data.source", "data.target"), ("data.valid_source", "data.valid_target")):
            if keys[0] in self.files and self.version > 1:
                self._refuse_copying(*keys)
        for key, paths in self.files.items():
            if key in _HELD_OUT_KEYS and self.version > 1:
                self._refuse_unused_column(key)
            for path in paths:
                if self.format_of(key, path) != "text":
                    next(self._lines(key, path), None)
            lengths = map(len, itertools.chain.from_iterable(self._documents(key)))
            seen = 0
            while seen < _BEGINNING_CHARACTERS and (length := next(lengths, None)) is not None:
                seen += length
            if not seen:
                names = value_at(self._recipe, key)
                raise ConfigError(f"{key}={names}: it is empty: give a file with text in it")

    def _refuse_unused_column(self, key: str) -> None:
        name, field = formats.field_key(self._recipe.data, key), self._field(key)
        asks_for_one = name != "text_key" or field.isdecimal()
        if asks_for_one and all(self.format_of(key, path) == "text" for path in self.files[key]):
            raise ConfigError(
                f"data.{name}={field} names a column, but {key} is read as plain text: set "
                f"data.format to csv, tsv or jsonl, or leave data.{name} out"
            )

    def _refuse_copying(self, source: str, target: str) -> None:
        data = self._recipe.data
        for path, other in zip(self.files[source], self.files[target], strict=False):
            format = self.format_of(source, path)
            if "text" not in (format, self.format_of(target, other)):
                if self._field(source) != self._field(target):
                    continue
            elif (
                data.format
                or format in formats.COLUMNAR
                or not _PAIR_OF_SENTENCES.match(formats.beginning_of(path))
            ):
                continue
            if not filecmp.cmp(path, other, shallow=False):
                continue
            raise ConfigError(
                f"{source} and {target} both hold {path}, so the model would learn to copy: name "
                "its columns with data.source_key and data.target_key (numbers from 1, if it has "
                "no header), and set data.format if its name does not tell it"
            )

    def train(self, by_document: bool = False) -> Iterator[Any]:
        """Yield the training split: 1-D arrays of tokens, or (source, target) pairs.

        Args:
            by_document: whether, in both splits of a text, an empty array follows each document
                but the last. Whole documents are then held out, where their sizes allow it.
        """
        if self._recipe.translates:
            pairs = self._pairs("data.source", "data.target")
            return self._checksummed(
                pairs if "data.valid_source" in self.files else self._hold_out_last_pairs(pairs)
            )
        self._ends = DocumentEnds() if by_document and self.version > 1 else None
        return self._marked(self._hold_out_end(self._tokens("data.text")))

    def valid(self) -> Iterator[Any]:
        """Yield the held-out split, in the same form as `train`."""
        if "data.valid_source" in self.files:
            return self._checksummed(self._pairs("data.valid_source", "data.valid_target"))
        if "data.valid" not in self.files:
            return self._marked(self._held_out)
        if self._ends is not None:
            self._ends = DocumentEnds()
        return self._marked(self._tokens("data.valid"))

    def _marked(self, items: Iterable[Any]) -> Iterator[Any]:
        items = self._checksummed(items)
        return items if self._ends is None else self._ends.marked(items)

    def _checksummed(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._digest.update(repr(item).encode() if self._recipe.translates else item.tobytes())
            yield item

    @contextlib.contextmanager
    def _naming(self, key: str, path: Path) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"{key}={path}: {error}") from None

    def _blocks(self, key: str, path: Path) -> Iterator[str]:
        with self._naming(key, path):
            yield from text_files.text_blocks(path, self.progress)

    def _lines(self, key: str, path: Path) -> Iterator[str]:
        format = self.format_of(key, path)
        with self._naming(key, path):
            yield from formats.texts_in(path, format, self._recipe.data, key, self.progress)

    def _documents(self, key: str, only: list[Path] | None = None) -> Iterator[Iterable[str]]:
        """A text file is one document, and so is any other's record. Blank ones are left out."""
        if key not in self.files:
            yield [samples.text()]
        for path in only or self.files.get(key, []):
            if self.format_of(key, path) != "text":
                yield from ([text] for text in self._lines(key, path) if text.strip())
                continue
            blocks, begun = self._blocks(key, path), []
            for block in blocks:
                begun.append(block)
                if block.strip():
                    yield itertools.chain(begun, blocks)

    def _journal(self, name: str, units: Iterable[list[tuple[str, Path]]]) -> Journal | None:
        """Each of the `units` is what one reader reads: files, with the keys that name them."""
        if not self.journals or name not in self.files:
            return None
        folder, checksums = self.journals
        contents = (
            [(self.format_of(key, path), self._field(key), checksums[path]) for key, path in unit]
            for unit in units
        )
        tokenizer = [hashlib.sha256(one).digest() for one in self.tokenizer.files.values()]
        return Journal(folder / name, (self.version, tokenizer), contents)

    def _resumed(self, key: str, skipped: int) -> None:
        print(f"data: {key} goes on where it was stopped", file=sys.stderr)
        self.progress(sum(path.stat().st_size for path in self.files[key][:skipped]))

    def _runs(self, key: str) -> Iterator[tuple[bool, Tokens]]:
        """Each run of tokens comes with whether it begins a document."""
        if isinstance(tokenizer := self.tokenizer, Bytes):  # there is no work to share or to keep
            return (
                (not at, np.frombuffer(block.encode(), np.uint8))
                for document in self._documents(key)
                for at, block in enumerate(document)
            )

        def pieces(*paths: Path) -> Iterator[parallel.Piece]:
            return parallel.pieces_of(tokenizer, self._documents(key, [*paths]))

        paths = self.files.get(key, [])
        readers: list[parallel.Reader] = [functools.partial(pieces, path) for path in paths]
        journal = self._journal(key, ([(key, path)] for path in paths))
        resumed = functools.partial(self._resumed, key)
        return parallel.tokenize(tokenizer, readers or [pieces], journal, resumed)

    def _tokens(self, key: str) -> Iterator[Tokens]:
        between = np.array(self.tokenizer.between_documents, parallel.dtype_of(self.tokenizer))
        found = 0
        for begins, run in self._runs(key):
            if begins and found:
                found += len(between)
                if self._ends is not None:
                    self._ends.add(found)
                yield between
            if len(run):
                found += len(run)
                yield run
        if not found:
            raise ConfigError(f"{key} gives no tokens: use another text, or another tokenizer")

    def _hold_out_end(self, runs: Iterator[Tokens]) -> Iterator[Tokens]:
        enough = 2 * (self.batch_tokens + 1)
        waiting: collections.deque[Tokens] = collections.deque()
        total = held = 0
        for run in regroup(runs, 1 << 16):
            waiting.append(run)
            total, held = total + len(run), held + len(run)
            while held - len(waiting[0]) >= max(enough, MOST_HELD_OUT_TOKENS):
                held -= len(waiting[0])
                yield waiting.popleft()
        copies = self._copies(total, enough)
        end, self.repeated = np.tile(np.concatenate(waiting), copies), copies > 1
        if self._ends and self.repeated:
            self._ends.repeat(total, copies)
        if "data.valid" in self.files:
            yield end
        else:
            count = min(int(total * copies * HELD_OUT_SHARE) + 1, MOST_HELD_OUT_TOKENS)
            if self._ends:
                count = self._ends.whole_documents(total * copies, count, MOST_HELD_OUT_TOKENS)
            self._held_out = [end[-count:]]
            yield end[:-count]

    def _copies(self, total: int, enough: int) -> int:
        """A short text is repeated, so that a step finds a whole batch."""
        # A blend, and a host that keeps documents, begin a new epoch within a step.
        if self._ends or self._recipe.corpus_name:
            enough = 2 * (self._recipe.data.sequence_length + 1)
        if total < enough and enough > _MOST_REPEATED_TOKENS and self.version > 1:
            raise ConfigError(
                f"data.text has {total:,} tokens, and one step takes {self.batch_tokens:,}: give "
                "more text, or lower train.micro_batch, train.micro_batches or data.sequence_length"
            )
        return -(-enough // total)

    def _sample_pairs(self) -> Iterator[tuple[str, str]]:
        return samples.pairs()

    def _sentences(self, *keys: str, counting: bool = True) -> Iterator[tuple[str, str]]:
        if keys[0] not in self.files:
            yield from self._sample_pairs()
            return
        sources, targets = (self.files[key] for key in keys)
        if len(sources) != len(targets):
            raise ConfigError(
                f"{keys[0]} has {len(sources)} files and {keys[1]} has {len(targets)}: "
                "give one of each language for every part"
            )
        blank = ""
        for paths in zip(sources, targets, strict=True):
            both = itertools.zip_longest(*map(self._lines, keys, paths))
            for number, pair in enumerate(both, start=1):
                source, target = ((line or "").strip() for line in pair)
                if None in pair and (source or target):
                    short = pair.index(None)
                    raise ConfigError(
                        f"{keys[short]}={paths[short]}: it ends before line {number}, and "
                        f"{paths[1 - short]} goes on: give both the same sentences, line by line"
                    )
                if source and target:
                    yield source, target
                elif counting and (source or target):
                    blank = blank or f"the first is line {number} of {paths[bool(source)]}"
                    self.notes[f"pairs with one blank side ({blank})"] += 1

    def _encoded_sentences(self, *keys: str) -> Iterator[list[int]]:
        """Sources and targets in turn. All files are read again on a resume, for the `notes`."""
        texts = itertools.chain.from_iterable(self._sentences(*keys))
        if isinstance(self.tokenizer, Bytes):
            return (list(text.encode()) for text in texts)
        files = [(key, path) for key in keys for path in self.files.get(key, ())]
        runs = parallel.tokenize(
            self.tokenizer,
            [lambda: ((True, "", text) for text in texts)],
            self._journal(keys[0], [files]),
            functools.partial(self._resumed, keys[0]),
        )
        return (run.tolist() for _, run in runs)

    def _pairs(self, *keys: str) -> Iterator[Pair]:
        longest, found, too_long = self._recipe.data.sequence_length, False, 0
        sentences = self._encoded_sentences(*keys)
        for source, target in zip(sentences, sentences, strict=True):
            if max(len(source), len(target)) + self._marks <= longest:
                found = True
                yield source, target
            else:
                too_long += 1
        if too_long:  # noted last, however far the reading was ahead
            self.notes[f"pairs of {keys[0]} beyond data.sequence_length ({longest})"] = too_long
        if not found:
            raise ConfigError(
                f"{keys[0]} has no sentence within data.sequence_length ({longest} tokens): "
                "give files with text in them, or raise the length"
            )

    def _hold_out_last_pairs(self, pairs: Iterator[Pair]) -> Iterator[Pair]:
        waiting: collections.deque[Pair] = collections.deque()
        total = 0
        for pair in pairs:
            waiting.append(pair)
            total += 1
            if len(waiting) > _MOST_HELD_OUT_PAIRS:
                yield waiting.popleft()
        if total < 2:
            raise ConfigError("data.source has one sentence: give more, so that one is held out")
        count = min(int(total * HELD_OUT_SHARE) + 1, _MOST_HELD_OUT_PAIRS)
        self._held_out = list(waiting)[-count:]
        yield from list(waiting)[:-count]
