"""`data.train_tokenizer`: a SentencePiece model from a sample of the corpus."""

import collections
import io
import random
import re
import sys
from collections.abc import Iterable

from moe_layers.options import ConfigError
from moe_recipes.data.tokenizers import SentencePiece

_MOST_LINES = 2_000_000
_LINE = re.compile(r"\S.{0,999}")  # the trainer leaves out lines of more than 4,192 bytes


def sample_lines(texts: Iterable[tuple[str, str]], most: int = _MOST_LINES) -> list[str]:
    """Draw at most `most` distinct lines, and the same ones each time.

    Args:
        texts: each one's language, and the text.
        most: the languages share it equally, so that a small one gets pieces of its own.
    """
    draw, seen = random.Random(0), collections.Counter[str]()
    kept: dict[str, list[str]] = {}
    for language, text in texts:
        if language not in kept:
            share = most // (len(kept) + 1)
            kept = {name: draw.sample(old, min(share, len(old))) for name, old in kept.items()}
            kept[language] = []
        lines = kept[language]
        for line in _LINE.findall(text):
            seen[language] += 1
            if len(lines) < share:
                lines.append(line)
            elif (at := draw.randrange(seen[language])) < share:
                lines[at] = line
    # Repeats, as of a file that serves several pairs, slow the trainer down quadratically.
    return sorted({line for lines in kept.values() for line in lines})


def train_sentencepiece(texts: Iterable[tuple[str, str]], pieces: int) -> SentencePiece:
    """Return a unigram model of at most `pieces` pieces, which decodes any text as it was.

    `texts` are as for `sample_lines`.
    """
    import sentencepiece

    lines = sample_lines(texts)
    print(f"data: training a SentencePiece model on {len(lines):,} lines", file=sys.stderr)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=(model := io.BytesIO()),
            vocab_size=pieces, hard_vocab_limit=False, byte_fallback=True,
            normalization_rule_name="identity", remove_extra_whitespaces=False, minloglevel=2,
            num_threads=16,  # on any machine, since the model may depend on it
        )  # fmt: skip
    except RuntimeError as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise ConfigError(
                f"data.train_tokenizer={pieces} is too small for the corpus's characters: "
                f"use more than {needed[1]}"
            ) from None
        raise ConfigError(
            f"data.train_tokenizer: SentencePiece failed ({error}): give more text, or a "
            "data.tokenizer"
        ) from None
    return SentencePiece(model.getvalue())
