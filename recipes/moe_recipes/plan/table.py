"""`moe-layers plan`: a recipe's size, and what each parallel layout costs on so many devices."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from moe_layers.options import ConfigError
from moe_recipes.data.languages import open_corpus
from moe_recipes.hosts import Host, Weight
from moe_recipes.hosts.costs import Estimate, Outline, in_units
from moe_recipes.quiet import quiet
from moe_recipes.recipe.building import with_values
from moe_recipes.recipe.conflicts import check_together
from moe_recipes.recipe.schema import Parallel, Recipe
from moe_recipes.run.memory import require_room_for_layouts
from moe_recipes.run.train import checked_host

_SIZES = ("data", "expert", "tensor", "expert_tensor", "pipeline")


def divisors(number: int) -> list[int]:
    """Return those of `number`, rising."""
    return [size for size in range(1, number + 1) if number % size == 0]


def layouts(recipe: Recipe, host: Host, devices: int) -> Iterator[Recipe]:
    """Yield the recipe on each parallel layout of `devices` ranks that `train` would accept."""
    for pipeline, tensor in itertools.product(divisors(devices), repeat=2):
        stage, context = devices // pipeline, recipe.parallel.context
        of_experts = divisors(stage) if recipe.moe else [1]
        for expert, split in itertools.product(of_experts, repeat=2):
            if stage % (tensor * context) or stage % (expert * split):
                continue
            parallel = Parallel(
                stage // (tensor * context), expert, tensor, split if recipe.moe else None,
                pipeline, context=context,
                virtual_pipeline=recipe.parallel.virtual_pipeline if pipeline > 1 else 1,
            )  # fmt: skip
            try:
                check_together(candidate := replace(recipe, parallel=parallel))
                host.check(candidate)
            except ConfigError:
                continue
            yield candidate


def _predicts(recipe: Recipe, weight: Weight) -> bool:
    return recipe.model.mtp_layers > 0 and (weight.layer or 0) >= recipe.model.layers


def count_parameters(recipe: Recipe, weights: list[Weight]) -> tuple[int, int]:
    """Return the number of all parameters, and of those that are active for one token.

    The layers of multi-token prediction are left out.
    """
    weights = [weight for weight in weights if not _predicts(recipe, weight)]
    total = sum(weight.size for weight in weights)
    experts = sum(layer.num_experts for layer in recipe.moe_layers)
    idle = experts - sum(layer.top_k for layer in recipe.moe_layers)
    in_experts = sum(weight.size for weight in weights if weight.split_by == "expert")
    return total, total - in_experts * idle // max(experts, 1)


def _sizes(parallel: Parallel) -> dict[str, int]:
    known = replace(parallel, data=parallel.data_size, expert_tensor=parallel.expert_tensor_size)
    return {name: getattr(known, name) for name in _SIZES}


class Built(NamedTuple):
    """A recipe's model, as its host builds it."""

    host: Host
    vocab_size: int
    outline: Outline
    counts: dict[str, int]  # of parameters, as `--json` names them


def build_model(recipe: Recipe) -> Built:
    """Check the `recipe`, and build its model on the meta device."""
    host = checked_host(recipe)
    require_room_for_layouts(recipe)
    vocab_size = host.vocab_size(recipe, open_corpus(recipe, is_read=False))
    with quiet():
        alone = with_values(recipe, {"parallel": None, "train.init_from": None})
        weights = host.weights(alone, vocab_size)
    total, active = count_parameters(recipe, weights)
    counts = {"parameters": total, "active_parameters": active}
    if predicting := sum(weight.size for weight in weights if _predicts(recipe, weight)):
        counts["mtp_parameters"] = predicting
    return Built(host, vocab_size, Outline(recipe, weights), counts)


def counts_in_words(found: dict[str, Any]) -> str:
    """Return a sentence for the counts of parameters that are `found`."""
    counts = "{parameters:,} parameters, {active_parameters:,} of them active for a token"
    if "mtp_parameters" in found:
        counts += "; multi-token prediction adds {mtp_parameters:,} in training"
    return counts.format_map(found)


def aligned(table: Sequence[Sequence[str]]) -> str:
    """Return the rows of a `table` as lines, each column flush right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in table)


def make_plan(recipe: Recipe, devices: int) -> dict[str, Any]:
    """Return the counts and each layout's estimates, sorted by memory, as `--json` does."""
    host, vocab_size, outline, counts = build_model(recipe)
    rows: list[dict[str, Any]] = []
    for candidate in layouts(recipe, host, devices):
        costs = Estimate(candidate, host, outline, vocab_size).costs()
        figures = {"memory": costs.memory, "sent": costs.sent} | costs._asdict()
        rows.append(
            _sizes(candidate.parallel)
            | {"in_recipe": _sizes(candidate.parallel) == _sizes(recipe.parallel)}
            | {"estimated_bytes": {name: round(size) for name, size in figures.items()}}
        )
    rows.sort(key=lambda row: tuple(row["estimated_bytes"].values()))
    return counts | {"devices": devices, "layouts": rows}


def plan(recipe: Recipe, devices: int | None, as_json: bool) -> int:
    """Print `make_plan` for `devices`, by default the recipe's number of ranks. Return 0."""
    found = make_plan(recipe, devices or recipe.parallel.ranks)
    if not found["layouts"]:
        raise ConfigError(
            f"no parallel layout fits --devices {devices}: the data-parallel ranks must divide "
            f"train.micro_batches ({recipe.train.micro_batches}), so change one of the two"
        )
    if as_json:
        print(json.dumps(found, indent=2))
        return 0
    columns = ("memory", "state", "activations", "sent", "tokens", "gradients", "other")
    table: list[tuple[str, ...]] = [
        ("", *_SIZES, "MEMORY", "state", "activations", "SENT", *columns[4:])
    ]
    for row in found["layouts"]:
        costs = (in_units(row["estimated_bytes"][name]) for name in columns)
        table.append(("*" * row["in_recipe"], *(str(row[name]) for name in _SIZES), *costs))
    print(
        f"{counts_in_words(found)}\n\nEstimates for {found['devices']} devices: the MEMORY of a "
        "rank, and the bytes that it has SENT after one step.\n"
    )
    print(aligned(table))
    print(
        "\n* is the recipe's own; choose another with parallel.data=... and so on. The estimates "
        "take routing\nto be even, and leave out temporary buffers and the device's runtime: "
        "keep a fifth of it free.\n\nFor the five fastest layouts that fit, add a device's memory "
        "and the devices in a node: --memory 80GB --per-node 8"
    )
    return 0
