"""Our names in fairseq's registries."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

Entry = TypeVar("Entry")


def unless_taken(register: Callable[[Entry], Any]) -> Callable[[Entry], Entry]:
    """Let a user's earlier model or criterion keep its name, such as `moe_cross_entropy`.

    The plugin is also loaded unasked, for a model that holds our layers.

    Args:
        register: One of fairseq's decorators. Each raises `ValueError` for a name that is taken.

    Returns:
        A decorator to use in its place.
    """

    def decorate(entry: Entry) -> Entry:
        with contextlib.suppress(ValueError):
            register(entry)
        return entry

    return decorate
