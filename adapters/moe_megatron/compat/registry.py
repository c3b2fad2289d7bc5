"""The list of cures, by name."""

import enum
from collections.abc import Callable
from dataclasses import dataclass


class When(enum.Enum):
    ALWAYS = enum.auto()
    ON_CPU = enum.auto()
    FOR_SCRIPT_ON_CPU = enum.auto()


@dataclass
class Cure:
    apply: Callable[[], None]
    when: When
    applied: bool = False


CURES: dict[str, Cure] = {}


def cure(when: When) -> Callable[[Callable[[], None]], None]:
    def register(apply: Callable[[], None]) -> None:
        CURES[apply.__name__] = Cure(apply, when)

    return register
