"""A recipe's corpus as streams of tokens, with a part held out."""

import collections
import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moe_layers.options import ConfigError, value_at
from moe_recipes import text_files
from moe_recipes.data import samples
from moe_recipes.data.json_lines import is_json_lines, json_texts
from moe_recipes.data.tokenizers import Tokenizer, open_tokenizer
from moe_recipes.recipe.paths import find_files
from moe_recipes.recipe.schema import PATH_LISTS, Recipe

HELD_OUT_SHARE, MOST_HELD_OUT_TOKENS, _MOST_HELD_OUT_PAIRS = 0.05, 1 << 20, 2000
_HELD_OUT_KEYS = {
    "data.text": "data.valid",
    "data.source": "data.valid_source",
    "data.target": "data.valid_target",
}
_BEGINNING_CHARACTERS = 1 << 18

Tokens = np.ndarray[Any, Any]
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


class Corpus:
    """A recipe's text files, tokenized as they are read. Exhaust `train()` before `valid()`.

    Args:
        recipe: names the files and the tokenizer. Making a corpus only finds the files.
        is_read: False for a plan or a dry run, whose files need not be on this machine.

    Attributes:
        files: the files that each key, such as "data.text", names.
        notes: how many items were left out, by reason.
        repeated: whether the text was so short that it was repeated.
    """

    def __init__(self, recipe: Recipe, is_read: bool = True) -> None:
        self._recipe, self.is_read = recipe, is_read
        self.files = {
            key: find_files(key, names, recipe.folder)
            for key in PATH_LISTS
            if (names := value_at(recipe, key)) and is_read and not recipe.data.binarized
        }
        self.progress: text_files.Progress = int
        self.notes: collections.Counter[str] = collections.Counter()
        self.repeated = False
        self._held_out: list[Any] = []
        self._digest = hashlib.sha256()
        for key, held_out in _HELD_OUT_KEYS.items():
            if key in self.files and held_out in self.files:
                self._exclude_held_out_files(key, held_out)

    def _exclude_held_out_files(self, key: str, held_out: str) -> None:
        """A folder often holds both its training and its validation text."""
        barred = {path.resolve() for path in self.files[held_out]}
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
        """The tokenizer that `data.tokenizer` names, loaded on first use."""
        return open_tokenizer(self._recipe.data.tokenizer)

    @property
    def fingerprint(self) -> str:
        """A checksum of the tokens that have been read so far."""
        return self._digest.hexdigest()[:16]

    @property
    def batch_tokens(self) -> int:
        """The number of tokens in one step, over all ranks."""
        train = self._recipe.train
        return self._recipe.data.sequence_length * train.micro_batch * train.micro_batches

    def check_beginning(self) -> None:
        """Refuse a corpus that is wrong from its first lines on, before anything is loaded."""
        for key in self.files:
            lengths = map(len, itertools.chain.from_iterable(self._documents(key)))
            seen = 0
            while seen < _BEGINNING_CHARACTERS and (length := next(lengths, None)) is not None:
                seen += length
            if not seen:
                names = value_at(self._recipe, key)
                raise ConfigError(f"{key}={names}: it is empty: give a file with text in it")

    def train(self) -> Iterator[Any]:
        """Yield the training split: 1-D arrays of tokens, or (source, target) pairs."""
        if self._recipe.translates:
            pairs = self._pairs("data.source", "data.target")
            return self._checksummed(
                pairs if "data.valid_source" in self.files else self._hold_out_last_pairs(pairs)
            )
        return self._checksummed(self._hold_out_end(self._tokens("data.text")))

    def valid(self) -> Iterator[Any]:
        """Yield the held-out split, in the same form as `train`."""
        if "data.valid_source" in self.files:
            return self._checksummed(self._pairs("data.valid_source", "data.valid_target"))
        return self._checksummed(
            self._tokens("data.valid") if "data.valid" in self.files else self._held_out
        )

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
        with self._naming(key, path):
            lines = text_files.text_lines(path, self.progress)
            as_json = is_json_lines(path)
            yield from json_texts(lines, self._recipe.data.text_key) if as_json else lines

    def _documents(self, key: str) -> Iterator[Iterable[str]]:
        """A text file is one document, and so is a line of JSON. Blank ones are left out."""
        if key not in self.files:
            yield [samples.text()]
        for path in self.files.get(key, ()):
            if is_json_lines(path):
                yield from ([text] for text in self._lines(key, path) if text.strip())
                continue
            blocks, begun = self._blocks(key, path), []
            for block in blocks:
                begun.append(block)
                if block.strip():
                    yield itertools.chain(begun, blocks)

    def _tokens(self, key: str) -> Iterator[Tokens]:
        tokenizer, found = self.tokenizer, False
        dtype = np.min_scalar_type(tokenizer.size - 1)
        for document in self._documents(key):
            if found:
                yield np.array(tokenizer.between_documents, dtype)
            for run in filter(len, tokenizer.encode_stream(document)):
                found = True
                yield np.array(run, dtype)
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
        copies = -(-enough // total)  # so that a step finds a whole batch
        end, self.repeated = np.tile(np.concatenate(waiting), copies), copies > 1
        if "data.valid" in self.files:
            yield end
        else:
            count = min(int(total * copies * HELD_OUT_SHARE) + 1, MOST_HELD_OUT_TOKENS)
            self._held_out = [end[-count:]]
            yield end[:-count]

    def _sentences(self, *keys: str) -> Iterator[tuple[str, str]]:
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
                elif source or target:
                    blank = blank or f"the first is line {number} of {paths[bool(source)]}"
                    self.notes[f"pairs with one blank side ({blank})"] += 1

    def _pairs(self, *keys: str) -> Iterator[Pair]:
        longest, found = self._recipe.data.sequence_length, False
        for texts in self._sentences(*keys) if keys[0] in self.files else samples.pairs():
            source, target = (list(self.tokenizer.encode(text)) for text in texts)
            if max(len(source), len(target)) < longest:  # a token marks the end
                found = True
                yield source, target
            else:
                self.notes[f"pairs of {keys[0]} beyond data.sequence_length ({longest})"] += 1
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
