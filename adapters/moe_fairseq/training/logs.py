"""The metrics of fairseq's `moe` branch, in a form that ranks and microbatches can add up."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from fairseq import metrics
from fairseq.logging.meters import AverageMeter, MetersDict
from torch import Tensor

from moe_fairseq.model.reports import Reports, RouterReport
from moe_layers import MoE
from moe_layers.options import ConfigError

_EXCHANGE_KEYS = (
    "exchange_ms",
    "exchange_mb",
    "exchange_within_nodes_mb",
    "exchange_between_nodes_mb",
)
_ROUTING_KEYS = (
    "entropy_gating",
    *(
        key.format(choice)
        for choice in (1, 2)
        for key in (
            "overflow_expert{}",
            "expert{}_balance_top",
            "expert{}_balance_bottom",
            "unused_expert{}_count",
        )
    ),
)
_LOSSES = ("inner_loss", "moe_gate_loss")
_OF_LAYERS = (*_ROUTING_KEYS, *_EXCHANGE_KEYS, "moe_dropped", "moe_layer_calls", "moe_loads")


def _routing(report: RouterReport) -> dict[str, Tensor]:
    """Shares are percentages of tokens; "top" and "bottom" are a fifth of the experts each."""
    found = {"entropy_gating": report.entropy}
    percent = 100 / report.tokens.clamp(min=1)
    for choice, load in enumerate(report.leading_loads, start=1):
        ranked, fifth = load.sort().values, math.ceil(len(load) / 5)
        found[f"overflow_expert{choice}"] = report.stats.dropped_at(choice - 1) * percent
        found[f"expert{choice}_balance_top"] = ranked[-fifth:].sum() * percent
        found[f"expert{choice}_balance_bottom"] = ranked[:fifth].sum() * percent
        found[f"unused_expert{choice}_count"] = (load == 0).sum()
    return found


def summarize(reports: Reports, layers: list[MoE]) -> dict[str, Any]:
    """One microbatch's entries for the criterion's log.

    Args:
        reports: Those of the layers that ran. LayerDrop may have skipped some.
        layers: All MoE layers of the model.

    Returns:
        Sums over the layers by metric, and `moe_loads`: tokens as [layers, experts].
    """
    if not layers:
        return {}
    device, experts = layers[0].router.weight.device, max(x.config.num_experts for x in layers)
    sums = {key: torch.zeros((), device=device) for key in (*_ROUTING_KEYS, "moe_dropped")}
    loads = torch.zeros(len(layers), experts, dtype=torch.long, device=device)
    for layer, report in reports:
        loads[layers.index(layer), : len(report.load)] += report.load
        sums["moe_dropped"] += report.stats.dropped
        for key, value in _routing(report).items():
            sums[key] += value.detach()
    log: dict[str, Any] = sums | {"moe_layer_calls": len(reports), "moe_loads": loads}
    if any(layer.groups.splits_experts for layer in layers):
        stats = [report.stats for _, report in reports]
        log["exchange_ms"] = 1e3 * sum(one.exchange_seconds for one in stats)
        log["exchange_mb"] = 1e-6 * sum(one.bytes_sent for one in stats)
        if any(layer.config.exchange.ranks_per_node for layer in layers):
            log["exchange_within_nodes_mb"] = 1e-6 * sum(one.bytes_within_nodes for one in stats)
            log["exchange_between_nodes_mb"] = 1e-6 * sum(one.bytes_between_nodes for one in stats)
    return log


def of_inner_criterion(log: dict[str, Any]) -> dict[str, Any]:
    """A `log` as the inner criterion wrote it. Some would report every key that they find."""
    own = {key: value for key, value in log.items() if key not in (*_LOSSES, *_OF_LAYERS)}
    return own | {"loss": log["inner_loss"]}


def split(log: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A `log`'s losses, as numbers, with the inner criterion's entries; and the layers' entries."""
    losses = {key: float(log[key]) for key in ("loss", *_LOSSES) if key in log}
    of_layers = {key: value for key, value in log.items() if key in _OF_LAYERS}
    return {key: log[key] for key in log if key not in of_layers} | losses, of_layers


def add_up(logging_outputs: list[dict[str, Any]]) -> dict[str, Any]:
    """The sum of each number or tensor in `logging_outputs`, by key."""
    totals: dict[str, Any] = defaultdict(int)
    for log in logging_outputs:
        for key, value in log.items():
            if isinstance(value, Tensor | int | float):
                totals[key] = totals[key] + value
    return dict(totals)


def log_losses(stock: MetersDict, totals: dict[str, Any]) -> None:
    """Log the total loss as `loss`, and the stock criterion's as `inner_loss`.

    So the routers' losses never enter the perplexity. All but `moe_gate_loss` are in bits.

    Args:
        stock: What the stock criterion logged for the inner loss.
        totals: The result of `add_up`.
    """
    size = totals["sample_size"]
    metrics.log_scalar("loss", totals["loss"] / size / math.log(2), size, round=3)
    for priority, _, key in stock.priorities:
        meter = stock[key]
        if isinstance(meter, AverageMeter):
            name = "inner_loss" if key == "loss" else key
            metrics.log_scalar(name, meter.avg, meter.count, priority, meter.round)
        elif hasattr(meter, "fn"):
            metrics.log_derived(key, functools.partial(_on_inner_loss, meter.fn), priority)
        else:
            raise ConfigError(f"the criterion's metric {key!r} cannot be logged: use log_scalar")
    metrics.log_scalar("moe_gate_loss", totals["moe_gate_loss"] / size, size, round=8)


def _on_inner_loss(derive: Callable[[Any], Any], meters: MetersDict) -> Any:
    return derive({**meters, "loss": meters["inner_loss"]})


def log_routing(totals: dict[str, Any]) -> None:
    """Log each routing metric in `totals`, from `add_up`, as a mean over the layers' calls."""
    calls = totals.get("moe_layer_calls", 0)
    for key in (*_ROUTING_KEYS, "moe_dropped", *_EXCHANGE_KEYS):
        if calls and key in totals:
            metrics.log_scalar(key, totals[key] / calls, calls, round=3)
