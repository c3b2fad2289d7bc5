"""Types for argparse."""

import argparse
import math
from collections.abc import Callable
from typing import Any


def at_least(least: float, most: float = 2**62) -> Callable[[str], Any]:
    """Return an argparse type for numbers from `least` to `most`, of the same type as `least`."""

    def read(text: str) -> float:
        try:
            value = type(least)(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "a whole number" if isinstance(least, int) else "a number"
            limit = f" to {most}" if most < 2**62 else ""
            raise argparse.ArgumentTypeError(
                f"{text!r} is not allowed: use {noun} from {least}{limit}"
            )
        return value

    return read
