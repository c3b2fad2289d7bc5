"""`moe-layers plan --memory`: the fastest parallel layouts that fit, as overrides."""

import itertools
import json
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from moe_layers.options import ConfigError, as_text, value_at
from moe_recipes.hosts.costs import in_units
from moe_recipes.plan.hardware import Hardware
from moe_recipes.plan.search import CHOSEN_KEYS, HOPS, RECOMPUTE, SHARD, Choice, Search
from moe_recipes.plan.table import Built, aligned, build_model, counts_in_words
from moe_recipes.recipe.building import checked_value, with_values
from moe_recipes.recipe.loading import load, overridden_keys
from moe_recipes.recipe.schema import LARGEST_TOTALS, RANKS, Parallel, Recipe, default_of
from moe_recipes.run.pretrained.keys import with_checkpoints_keys

_SHOWN = 5
_SIZES = ("data", "expert", "tensor", "expert_tensor", "context", "pipeline", "virtual_pipeline")
_PARTS = ("step", "compute", "bubble", "within_nodes", "between_nodes")
_MORE_DEVICES = (2, 4, 8, 16, 32, 64)  # the multiples that are tried if nothing fits


class Request(NamedTuple):
    """A recipe whose parallel layout is open."""

    name: str
    overrides: Sequence[str]
    recipe: Recipe  # on one rank
    stated: dict[str, Any]  # the values of the `CHOSEN_KEYS` in its file and its overrides
    fixed: dict[str, Any]  # those in its overrides


def read_request(name: str, overrides: Sequence[str]) -> Request:
    """Load the recipe `name` with its `overrides`, which need not suit the rest of its layout."""
    stated: dict[str, Any] = {}

    def on_one_rank(values: dict[str, Any]) -> dict[str, Any]:
        given = [key for key in CHOSEN_KEYS if values.get(key) is not None]
        stated.update({key: checked_value(key, values[key]) for key in given})
        opened = {key for key in given if key.startswith("parallel.")}
        opened |= {HOPS} - overridden_keys(overrides)
        return with_checkpoints_keys({key: values[key] for key in values if key not in opened})

    recipe = load(name, overrides, on_one_rank)
    keys = overridden_keys(overrides)
    fixed = {key: value for key, value in stated.items() if key in keys}
    return Request(name, overrides, recipe, stated, fixed)


def hardware_for(
    request: Request, devices: int | None, memory: int, given: dict[str, Any]
) -> Hardware:
    """Return the hardware from the flags `devices` and `memory`, and the others that are `given`.

    The `request` has the defaults for the number of devices, and for those in a node.
    """
    sizes = {key.removeprefix("parallel."): value for key, value in request.stated.items()}
    own = Parallel(**{name: sizes[name] for name in (*_SIZES, "nodes") if name in sizes})
    nodes, per_node = request.fixed.get("parallel.nodes"), given.get("per_node")
    devices = devices or (nodes * per_node if nodes and per_node else own.ranks)
    if not per_node and nodes:
        per_node = max(devices // nodes, 1)
    elif not per_node and own.nodes > 1 and not request.fixed.keys() - {HOPS, RECOMPUTE, SHARD}:
        per_node = max(own.ranks // own.nodes, 1)
    hardware = Hardware(devices, memory, **given | ({"per_node": per_node} if per_node else {}))
    per_node = hardware.per_node
    if devices > per_node and devices % per_node:
        whole = hardware.nodes * per_node
        raise ConfigError(
            f"{devices} devices do not fill nodes of {per_node}: use --devices {whole - per_node} "
            f"or {whole}, or another --per-node"
        )
    if nodes not in (None, hardware.nodes):
        raise ConfigError(
            f"parallel.nodes={nodes} contradicts {devices} devices in nodes of {per_node}, which "
            f"make {hardware.nodes}: leave it out, or change --devices or --per-node"
        )
    if devices > LARGEST_TOTALS[RANKS]:
        raise ConfigError(
            f"{devices:,} devices are too many: use {LARGEST_TOTALS[RANKS]:,} at most"
        )
    return hardware


def _value(recipe: Recipe, key: str) -> Any:
    is_split = key == "parallel.expert_tensor" and recipe.moe
    return recipe.parallel.expert_tensor_size if is_split else value_at(recipe, key)


def overrides_of(request: Request, recipe: Recipe) -> list[str]:
    """Return the words that make `recipe` of the `request`'s file: the user's own, then ours."""
    words = list(request.overrides)
    for key in CHOSEN_KEYS:
        value = _value(recipe, key)
        default = recipe.parallel.tensor if key == "parallel.expert_tensor" else default_of(key)
        needed = value != request.stated.get(key, default if value is not None else None)
        # The sizes that matter are spelt out, even where the file has them already.
        if key not in request.fixed and (needed or value not in (None, default)):
            words.append(f"{key}={'null' if value is None else as_text(value)}")
    return words


def _row(request: Request, choice: Choice) -> dict[str, Any]:
    recipe, time, costs = choice
    parallel = replace(recipe.parallel, expert_tensor=recipe.parallel.expert_tensor_size)
    return {name: getattr(parallel, name) for name in (*_SIZES, "nodes")} | {
        "recompute": recipe.train.recompute,
        "shard_optimizer": recipe.train.shard_optimizer,
        "overrides": overrides_of(request, recipe),
        "estimated_seconds": {name: getattr(time, name) for name in _PARTS},
        "estimated_bytes": {
            name: round(getattr(costs, name)) for name in ("memory", "state", "activations")
        },
    }


def make_recommendation(
    request: Request, hardware: Hardware, count: int = _SHOWN
) -> dict[str, Any]:
    """Return the `count` best layouts for the `request` on this `hardware`, as `--json` does."""
    built = build_model(request.recipe)
    recipe = with_values(request.recipe, {"train.init_from": None})  # it need not be here yet
    search = Search(recipe, built, hardware, request.fixed)
    if not (best := list(itertools.islice(search.fastest(), count))):
        raise ConfigError(_why_not(request._replace(recipe=recipe), built, hardware, search))
    described = hardware._asdict()
    return built.counts | {
        "devices": described.pop("devices"),
        "hardware": described,
        "layouts": [_row(request, choice) for choice in best],
    }


def _why_not(request: Request, built: Built, hardware: Hardware, search: Search) -> str:
    if not (nearest := search.smallest()):
        fixed = shlex.join(f"{key}={as_text(value)}" for key, value in request.fixed.items())
        reason = search.obstacle() or (
            "data x context x tensor x pipeline must be their number, expert x expert_tensor must "
            "divide a stage's ranks, and data must divide train.micro_batches "
            f"({request.recipe.train.micro_batches})"
        )
        return (
            f"no parallel layout of {hardware.devices} devices is allowed"
            f"{f' with {fixed}' * bool(fixed)}. Change --devices, train.micro_batches or a key "
            f"that you fixed. One obstacle: {reason}"
        )
    costs = nearest.costs
    return "\n".join(
        [
            f"no parallel layout fits {hardware.devices} devices of {in_units(hardware.memory)}, "
            f"of which {in_units(hardware.usable)} may be used. The nearest needs an estimated "
            f"{in_units(costs.memory)} ({in_units(costs.state)} of weights, gradients and "
            f"optimizer state, {in_units(costs.activations)} of activations):",
            f"  {shlex.join(overrides_of(request, nearest.recipe))}",
            "Any one of these makes room:",
            *(f"  {remedy}" for remedy in _remedies(request, built, hardware, costs.memory)),
        ]
    )


def _remedies(request: Request, built: Built, hardware: Hardware, needed: float) -> Iterator[str]:
    """Each is tried before it is named."""
    recipe, fixed, train = request.recipe, request.fixed, request.recipe.train

    def helps(recipe: Recipe, hardware: Hardware, fixed: dict[str, Any]) -> bool:
        return Search(recipe, built, hardware, fixed).has_room()

    for keys in dict.fromkeys([*((key,) for key in fixed), (*fixed,)] if fixed else ()):
        if helps(recipe, hardware, {key: fixed[key] for key in fixed if key not in keys}):
            yield f"leave out {' and '.join(keys)}"
            break
    if train.micro_batch > 1 and not train.max_tokens:
        batches = train.micro_batch * train.micro_batches
        smaller = replace(recipe, train=replace(train, micro_batch=1, micro_batches=batches))
        if helps(smaller, hardware, fixed):
            yield f"train.micro_batch=1 train.micro_batches={batches}, which is the same batch"
    in_bf16 = replace(recipe, train=replace(train, precision="bf16"))
    if train.precision == "fp32" and helps(in_bf16, hardware, fixed):
        yield "train.precision=bf16"
    for times in () if "parallel.nodes" in fixed else _MORE_DEVICES:
        more = hardware._replace(devices=times * hardware.devices)
        more = more._replace(devices=more.nodes * more.per_node) if more.nodes > 1 else more
        if more.devices <= LARGEST_TOTALS[RANKS] and helps(recipe, more, fixed):
            yield f"--devices {more.devices}"
            break
    if (free := int(100 * (1 - needed / hardware.memory))) > 0:
        yield f"--headroom {free / 100:g}, at the risk of running out of memory"
    size = int(needed / (1 - hardware.headroom) / 2**30) + 1
    yield f"devices of {size} GiB, or a smaller model"


def recommend(request: Request, hardware: Hardware, as_json: bool) -> int:
    """Print `make_recommendation` for the `request` and the `hardware`. Return 0."""
    try:
        found = make_recommendation(request, hardware)
    except ConfigError as error:
        raise ConfigError(f"{request.name}: {error}") from None
    print(json.dumps(found, indent=2) if as_json else _in_words(request, hardware, found))
    return 0


def _in_words(request: Request, hardware: Hardware, found: dict[str, Any]) -> str:
    rows = dict(enumerate(found["layouts"], start=1))
    best = rows[1]["estimated_seconds"]["step"]
    unit, scale = ("seconds", 1) if best >= 0.1 else ("milliseconds", 1000)
    digits = max(2 - math.floor(math.log10(best * scale)), 1)
    heads = ("data", "expert", "tensor", "expert_tensor", "context", "pipeline", "virtual")
    table = [["", *heads, "MEMORY", "STEP", "compute", "bubble", "within", "between"]]
    for number, row in rows.items():
        sizes, seconds = (str(row[name]) for name in _SIZES), row["estimated_seconds"]
        times = (f"{seconds[name] * scale:.{digits}f}" for name in _PARTS)
        table.append([str(number), *sizes, in_units(row["estimated_bytes"]["memory"]), *times])
    pasted = "\n".join(f"{number}  {shlex.join(row['overrides'])}" for number, row in rows.items())
    nodes = f"{hardware.nodes} nodes of {hardware.per_node}" if hardware.nodes > 1 else "one node"
    return (
        f"{counts_in_words(found)}\n\n"
        f"The fastest layouts that fit {hardware.devices} x {in_units(hardware.memory)} in "
        f"{nodes}, with {hardware.headroom:.0%} kept free.\nAll figures are estimates: the MEMORY "
        f"of a rank, and the {unit} of a STEP, which is made of\ncompute, the pipeline's bubble, "
        "and traffic within and between nodes.\n\n"
        f"{aligned(table)}\n\n"
        f"Paste one after `moe-layers train {shlex.quote(request.name)}`. Each keeps the global "
        f"batch.\n\n{pasted}\n\n"
        f"Rates assumed for a device, in TFLOP/s and GB/s:\n  --tflops {hardware.tflops:g} "
        f"--memory-bandwidth {hardware.memory_bandwidth:g} --within-nodes "
        f"{hardware.within_nodes:g} --between-nodes {hardware.between_nodes:g}\n"
        "Routing is taken to be even. Time the first few on your cluster before a long run."
    )
