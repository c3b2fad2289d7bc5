"""Types for argparse."""

import argparse
import math
import re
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


def memory_size(text: str) -> int:
    """An argparse type for a device's memory, in bytes. As on a data sheet, a GB is a GiB."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([mgt])i?b?)?", text.strip().lower())
    size = float(found[1]) * 1024 ** (2 + "mgt".index(found[2] or "g")) if found else 0
    if not 2**20 <= size <= 2**42:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not allowed: give one device's memory, from 1MiB to 4TiB, such as 80, "
            "80GB or 81559MiB"
        )
    return int(size)
