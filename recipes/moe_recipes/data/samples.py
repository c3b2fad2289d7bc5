"""What a recipe learns when it names no corpus."""

import random
from collections.abc import Iterator

DIGITS = {
    "en": ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"),
    "de": ("null", "eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun"),
    "fr": ("zéro", "un", "deux", "trois", "quatre", "cinq", "six", "sept", "huit", "neuf"),
}


def text() -> str:
    """Return the topics of Python's reference manual, which come with the interpreter."""
    from pydoc_data.topics import topics

    return "\n".join(topics[topic] for topic in sorted(topics))


def pairs(source: str = "en", target: str = "de") -> Iterator[tuple[str, str]]:
    """Yield 4,000 distinct pairs, each of four digits spelt out in two languages of `DIGITS`."""
    for number in random.Random(0).sample(range(10_000), 4000):
        digits = [int(digit) for digit in f"{number:04}"]
        yield (
            " ".join(DIGITS[source][d] for d in digits),
            " ".join(DIGITS[target][d] for d in digits),
        )
