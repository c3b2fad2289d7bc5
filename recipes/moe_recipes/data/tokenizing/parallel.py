"""Tokenize on all cores, in order. The tokenizers release the GIL, so threads suffice."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from moe_recipes.data.documents import Tokens
from moe_recipes.data.tokenizers import Tokenizer
from moe_recipes.data.tokenizing.journal import Encoded, Journal, Place

_JOB = 1 << 17  # characters
_COST_OF_A_PIECE = 64  # likewise: it bounds a job of very short documents
_JOBS_PER_CORE = 3

# Whether it begins a document, and then the context and the text, as `Tokenizer.cut` gives them.
Piece = tuple[bool, str, str]
Reader = Callable[[], Iterable[Piece]]  # of one file
Job = tuple[Place, list[Piece]]


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def dtype_of(tokenizer: Tokenizer) -> Any:
    """Return the smallest type that holds the ids of `tokenizer`."""
    return np.min_scalar_type(tokenizer.size - 1)


def pieces_of(tokenizer: Tokenizer, documents: Iterable[Iterable[str]]) -> Iterator[Piece]:
    """Cut `documents`, each given in blocks, where `tokenizer` allows."""
    for document in documents:
        begins = True
        for context, text in tokenizer.cut(document):
            yield begins, context, text
            begins = False


def _jobs(files: Sequence[Reader], start: Place) -> Iterator[Job]:
    job, size = [], 0
    for number in range(start.file, len(files)):
        done = start.pieces if number == start.file else 0
        for count, piece in enumerate(itertools.islice(files[number](), done, None), done + 1):
            job.append(piece)
            last = number, count
            if (size := size + len(piece[2]) + _COST_OF_A_PIECE) >= _JOB:
                yield Place(*last), job
                job, size = [], 0
    if job:
        yield Place(*last), job


def _encode(tokenizer: Tokenizer, place: Place, pieces: list[Piece]) -> Encoded:
    runs = tokenizer.encode_all([context + text for _, context, text in pieces])
    length_of = functools.cache(lambda context: len(tokenizer.encode(context)))
    runs = [
        run[length_of(context) :] if context else run
        for run, (_, context, _) in zip(runs, pieces, strict=True)
    ]
    begins, lengths = np.array([piece[0] for piece in pieces]), np.array([*map(len, runs)])
    tokens = np.fromiter(itertools.chain.from_iterable(runs), dtype_of(tokenizer), lengths.sum())
    return Encoded(place, begins, lengths, tokens)


def _in_order(tokenizer: Tokenizer, jobs: Iterable[Job]) -> Iterator[Encoded]:
    """Only a few jobs are ahead of the reader, which bounds the memory."""
    pool = ThreadPoolExecutor(threads := cores(), "tokenize")
    running: collections.deque[Future[Encoded]] = collections.deque()
    try:
        for job in jobs:
            running.append(pool.submit(_encode, tokenizer, *job))
            while running and (len(running) > _JOBS_PER_CORE * threads or running[0].done()):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _runs(encoded: Encoded) -> Iterator[tuple[bool, Tokens]]:
    start = 0
    for begins, end in zip(encoded.begins.tolist(), encoded.lengths.cumsum().tolist(), strict=True):
        yield begins, encoded.tokens[start:end]
        start = end


def tokenize(
    tokenizer: Tokenizer,
    files: Sequence[Reader],
    journal: Journal | None = None,
    skipped: Callable[[int], Any] = int,
) -> Iterator[tuple[bool, Tokens]]:
    """Yield, for each piece of `files`, whether it begins a document, and its tokens.

    Args:
        tokenizer: is called from several threads.
        files: those that `journal` holds in full are not read, except for its last.
        journal: gives what an earlier run made, and takes the rest.
        skipped: is told how many files were not read, if `journal` held any tokens.
    """
    start = Place()
    for encoded in journal.replay(dtype_of(tokenizer)) if journal else ():
        start = encoded.place
        yield from _runs(encoded)
    if any(start):
        skipped(start.file)
    for encoded in _in_order(tokenizer, _jobs(files, start)):
        if journal:
            journal.add(encoded)
        yield from _runs(encoded)
