"""Megatron's own answers to what `plan` works out, inside a Megatron worker."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

from support import megatron_cases

# isort: split
from moe_layers import ConfigError
from moe_recipes.hosts import find_host
from moe_recipes.plan.hardware import Hardware
from moe_recipes.plan.search import Search
from moe_recipes.plan.step_time import Timer
from moe_recipes.plan.table import build_model, divisors
from moe_recipes.recipe.conflicts import check_together
from moe_recipes.recipe.loading import load
from moe_recipes.recipe.schema import Parallel


def megatrons_flops(name, overrides, vocab_size):
    """Its count for a token, for the command that this recipe gives."""
    from megatron.training.training import num_floating_point_operations

    recipe = load(name, [*overrides, "parallel=null"])
    flags = find_host("megatron").command(recipe, "cpu", vocab_size)[3:]
    config = megatron_cases.arguments.transformer_config(megatron_cases.arguments.parse(flags))
    config.moe_latent_size = recipe.moe.latent.dim or None
    config.moe_shared_expert_intermediate_size = recipe.moe.shared.hidden_dim or None
    config.gated_linear_unit = recipe.moe.gated
    model = SimpleNamespace(
        transformer=config, vocab_size=vocab_size, should_pad_vocab=False,
        make_vocab_size_divisible_by=1,
    )  # fmt: skip
    length = recipe.data.sequence_length
    return num_floating_point_operations(model, 1, sequence_length=length) / length


def megatrons_groups(tensor, context, pipeline, expert, expert_tensor, data):
    """Rank 0's, in the order of `traffic.Groups`."""
    from megatron.core.parallel_state import RankGenerator

    order, replicas = "tp-cp-ep-dp-pp", tensor * context * data // (expert * expert_tensor)
    dense = RankGenerator(tensor, 1, data, pipeline, context, order)
    experts = RankGenerator(expert_tensor, expert, replicas, pipeline, 1, order)
    names = [(dense, name) for name in ("tp", "cp", "pp", "dp-cp")]
    return [one.get_ranks(name)[0] for one, name in (*names, (experts, "dp"), (experts, "tp-ep"))]


def search_and_trial(words, devices, per_node, memory):
    """Step times: the search's five; of each split by trial; and of those that fit, rising."""
    recipe = load("megatron_gpt_tiny", words)
    built, hardware = build_model(recipe), Hardware(devices, memory, per_node)
    search = Search(recipe, built, hardware, {"moe.exchange.ranks_per_node": None})
    timer, tried, fitting = Timer(recipe, built, hardware), {}, {}
    keys = ("tensor", "context", "pipeline", "expert", "expert_tensor")
    for *split, chunks, recompute, shard in itertools.product(
        *[divisors(devices)] * len(keys), range(1, 5), (False, True), (False, True)
    ):
        data, rest = divmod(devices, math.prod(split[:3]))
        if rest or devices // split[2] % math.prod(split[3:]):
            continue
        sizes = dict(zip(keys, split, strict=True)) | {"data": data, "virtual_pipeline": chunks}
        train = replace(recipe.train, recompute=recompute, shard_optimizer=shard)
        one = replace(recipe, parallel=Parallel(**sizes), train=train)
        try:
            built.host.check(one)
            check_together(one)
        except ConfigError:
            continue
        step = timer.time(one).step
        for times in (tried, fitting)[
            : 1 + (timer.estimate(one).costs().memory <= hardware.usable)
        ]:
            times[*split] = min(times.get((*split,), math.inf), step)
    found = [choice.time.step for choice in itertools.islice(search.fastest(), 5)]
    return found, [*tried.values()], sorted(fitting.values())
