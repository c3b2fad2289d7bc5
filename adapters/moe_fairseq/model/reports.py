"""How a layer's losses and statistics reach the criterion.

They leave a layer as outputs, so they keep their gradient under activation checkpointing, are
counted once, and leave nothing on a module for `--store-ema` to copy.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layers import MoE, MoEOutput
from moe_layers.stats import MoEStats


class RouterReport(NamedTuple):
    """The router's losses and statistics from one call of one layer. Unmarked ones are scalars."""

    balance_loss: Tensor
    other_losses: Tensor  # their weighted sum
    entropy: Tensor
    tokens: Tensor
    load: Tensor  # [experts]
    leading_loads: Tensor  # [1 or 2, experts]: the loads of the first and second choices
    stats: MoEStats

    @staticmethod
    def of(layer: MoE, out: MoEOutput) -> "RouterReport":
        """The report for `out`, which `layer` returned."""
        stats, leading = out.stats, range(min(layer.config.top_k, 2))
        return RouterReport(
            out.balance_loss,
            out.aux_loss - layer.config.losses.balance * out.balance_loss,
            stats.entropy,
            stats.tokens,
            stats.tokens_per_expert,
            torch.stack([stats.tokens_per_expert_at(choice) for choice in leading]),
            stats,
        )


Reports = list[tuple[MoE, RouterReport]]
_HAS_PUBLISHER = "_has_report_publisher"
_listeners: ContextVar[tuple[Reports, ...]] = ContextVar("moe_reports", default=())


@contextlib.contextmanager
def collecting() -> Iterator[Reports]:
    """Yields a list that gains an entry for each MoE layer that runs."""
    reports: Reports = []
    token = _listeners.set((*_listeners.get(), reports))
    try:
        yield reports
    finally:
        _listeners.reset(token)


def publish(layer: MoE, report: RouterReport) -> None:
    """Add one call's `report` on `layer` to every list that is being collected."""
    for reports in _listeners.get():
        reports.append((layer, report))


def is_collecting() -> bool:
    """Whether any list is being collected."""
    return bool(_listeners.get())


def set_has_publisher(layer: MoE) -> None:
    """Note that a hook publishes `layer`'s reports. A copy of the model keeps hook and note."""
    vars(layer)[_HAS_PUBLISHER] = True


def has_publisher(layer: MoE) -> bool:
    """Whether `set_has_publisher` was called for `layer`."""
    return _HAS_PUBLISHER in vars(layer)
