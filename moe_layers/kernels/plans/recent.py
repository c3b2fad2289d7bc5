"""A small cache for plans that are made on the host and used on the device."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

Plan = TypeVar("Plan")


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Recent:
    """Keeps the plans used last. One that a CUDA graph points to is never freed."""

    _captured: list[Any] = []  # noqa: RUF012

    def __init__(self, most: int = 16) -> None:
        self._most = most
        self._plans: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        if (plan := self._plans.pop(key, None)) is None:
            with torch.device("cpu"), torch.inference_mode(False):
                plan = make()
        self._plans[key] = plan
        for old in [*self._plans][: -self._most]:
            self._plans.pop(old, None)
        if _is_capturing() and not any(plan is kept for kept in self._captured):
            self._captured.append(plan)
        return plan
