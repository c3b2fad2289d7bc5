"""Compare `plan`'s estimate with this machine's memory, before anything is allocated."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moe_layers.attention.patterns import Rule
from moe_layers.options import ConfigError
from moe_recipes.hosts import Host, Weight
from moe_recipes.hosts.costs import Costs, Estimate, in_units
from moe_recipes.quiet import quiet
from moe_recipes.recipe.building import with_values
from moe_recipes.recipe.schema import Recipe

_SURE_SHARE = 0.75  # of the estimated activations, which can be too high
_PROCESS_BYTES = 128 << 20  # less than a process needs for torch alone
_REMEDY = (
    "Use a smaller model, train.micro_batch or data.sequence_length; or train.recompute=true; or "
    "more nodes (`moe-layers plan` compares parallel layouts). --shrink tries a small copy here"
)


class Limit(NamedTuple):
    """A bound on memory."""

    size: int  # in bytes
    what: str  # a sentence, with a gap for the size
    shared: bool  # whether the ranks of a node share it


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the limits of this process's cgroup and those above it. `root` holds proc and sys."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or 2
            inner = Path(group.lstrip("/"))
            for folder in (inner, *inner.parents):
                with contextlib.suppress(OSError, ValueError):  # it may say "max"
                    yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())


def limits(device: str) -> list[Limit]:
    """Return all that bounds the memory of tensors on `device`, which is "cpu" or "cuda"."""
    if device == "cuda":
        import torch

        return [Limit(torch.cuda.get_device_properties(0).total_memory, "a GPU has {}", False)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    found = [Limit(physical, "this machine has {}", True)]
    found += [
        Limit(size, "this container or job (cgroup) has {}", True) for size in cgroup_limits()
    ]
    for flag, kind in (("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA)):
        if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            found.append(Limit(size, f"`ulimit {flag}` allows a process {{}}", False))
    return sorted(found)


def _weights(recipe: Recipe, host: Host, vocab_size: int, exact: bool = False) -> list[Weight]:
    alone = with_values(recipe, {"parallel": None, "train.init_from": None})
    with quiet():
        return (host.weights if exact else host.approximate_weights)(alone, vocab_size)


def _exceeded(recipe: Recipe, stages: list[Costs], device: str) -> Limit | None:
    # On a GPU, `host_args` may choose a fused attention or offloading, of which we know nothing.
    share = 0 if device == "cuda" and recipe.host_args else _SURE_SHARE
    bounds = limits(device)
    needs = [stage.state + share * stage.activations for stage in stages]
    ranks = recipe.parallel.ranks // recipe.parallel.nodes
    of_node = ranks * (sum(needs) / len(needs) + _PROCESS_BYTES)
    return next((one for one in bounds if (of_node if one.shared else max(needs)) > one.size), None)


def require_room_for_layouts(recipe: Recipe) -> None:
    """Refuse sparse attention layouts that cannot fit. A save draws them, on the CPU."""
    if not (sparse := recipe.attention) or not recipe.train.check_memory:
        return
    layout, model = sparse.layout(0, causal=True), recipe.model
    if isinstance(layout, Rule):  # it has no grid
        return
    blocks = -(-(sparse.max_seq_length or recipe.data.sequence_length) // layout.block)
    heads = model.heads if layout.different_layout_per_head else 1
    layers = max(len(sparse.layers_of(model.layers)) // recipe.parallel.pipeline, 1)
    if (needed := layers * heads * blocks**2) > (limit := limits("cpu")[0]).size:
        raise ConfigError(
            f"the attention layouts do not fit in memory: they take {in_units(needed)}, and "
            f"{limit.what.format(in_units(limit.size))}. Use a larger attention.block, or a "
            "smaller data.sequence_length or attention.max_seq_length"
        )


def require_room(recipe: Recipe, host: Host, vocab_size: int, device: str) -> str:
    """Refuse a run that cannot fit this machine, unless `train.check_memory` is off.

    Args:
        recipe: the run.
        host: its host. One without `plan` is not checked.
        vocab_size: the rows of the embedding.
        device: "cpu" or "cuda".

    Returns:
        What to say if it runs out of memory all the same.
    """

    require_room_for_layouts(recipe)

    def estimate(exact: bool) -> list[Costs]:
        return Estimate(
            recipe, host, _weights(recipe, host, vocab_size, exact), vocab_size
        ).stages()

    try:
        stages = estimate(False)
        if recipe.host_args and recipe.train.check_memory and _exceeded(recipe, stages, device):
            stages = estimate(True)  # they may make the model smaller
    except ConfigError:
        return _REMEDY
    exceeded, fullest = _exceeded(recipe, stages, device), max(stages, key=lambda one: one.memory)
    limit, ranks = exceeded or limits(device)[0], recipe.parallel.ranks // recipe.parallel.nodes
    facts = (
        f"`plan` estimates {in_units(fullest.memory)} for a rank ({in_units(fullest.state)} of "
        f"weights, gradients and optimizer state, {in_units(fullest.activations)} of activations), "
        f"and {limit.what.format(in_units(limit.size))}"
        + f" for {ranks} processes" * (limit.shared and ranks > 1)
        + f". {_REMEDY}"
    )
    if exceeded and recipe.train.check_memory:
        raise ConfigError(
            f"this run does not fit in memory: {facts}, and train.check_memory=false tries anyway"
        )
    return facts


def require_room_for_weights(
    recipe: Recipe, host: Host, device: str, precision: str = "fp32"
) -> None:
    """Refuse to load a run's whole model, in `precision`, onto a `device` that cannot hold it."""
    try:
        served = with_values(recipe, {"model.mtp_layers": 0, "train.mtp_loss_weight": None})
        weights = _weights(served, host, recipe.model.vocab_size or 1)
    except ConfigError:
        return
    needed = (4 if precision == "fp32" else 2) * sum(weight.size for weight in weights)
    if needed > (limit := limits(device)[0]).size:
        halving = "--precision bf16 in eval and generate, or " * (precision == "fp32")
        raise ConfigError(
            f"the model of {recipe.out} does not fit in memory: one process needs "
            f"{in_units(needed)} for its {precision} weights, and "
            f"{limit.what.format(in_units(limit.size))}. Use {halving}a larger machine, or "
            "`moe-layers convert` it for a server that splits it"
        )
