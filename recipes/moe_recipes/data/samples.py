"""What a recipe learns when it names no corpus."""

import random
from collections.abc import Iterator

_ENGLISH = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_GERMAN = ("null", "eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun")


def text() -> str:
    """Return the topics of Python's reference manual, which come with the interpreter."""
    from pydoc_data.topics import topics

    return "\n".join(topics[topic] for topic in sorted(topics))


def pairs() -> Iterator[tuple[str, str]]:
    """Yield 4,000 distinct (English, German) pairs, each of four digits spelt out."""
    for number in random.Random(0).sample(range(10_000), 4000):
        digits = [int(digit) for digit in f"{number:04}"]
        yield " ".join(_ENGLISH[d] for d in digits), " ".join(_GERMAN[d] for d in digits)
