"""Bytes and time of one call's exchange."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch


class Traffic:
    """Where a dispatcher reports one call's communication.

    On a GPU, time is taken by events, so that the host waits only when `seconds` is read.

    Attributes:
        bytes_sent: The dispatcher adds all that it sends to other ranks.
        bytes_between_nodes: It adds here too what of that goes to another node.
    """

    def __init__(self, device: torch.device) -> None:
        self.bytes_sent = self.bytes_between_nodes = 0
        self._device = device
        self._spans: list[tuple[Any, Any]] = []

    def _now(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """A context whose time counts as communication."""
        start = self._now()
        yield
        self._spans.append((start, self._now()))

    @property
    def seconds(self) -> float:
        """The time spent in `timing`."""
        if self._device.type == "cpu":
            return float(sum(end - start for start, end in self._spans))
        for _, end in self._spans:
            end.synchronize()
        return float(sum(start.elapsed_time(end) for start, end in self._spans)) / 1000
