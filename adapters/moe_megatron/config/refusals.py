"""Everything that our layers would refuse in a config, found at once and named by its flags."""

import copy
import dataclasses
import re
from collections.abc import Callable
from typing import Any

from moe_layers.options import ConfigError
from moe_layers.parallel.sizes import check_layout
from moe_megatron.config import fields
from moe_megatron.config.options import FLAGS, PluginOptions
from moe_megatron.config.problems import Problem, flags_of
from moe_megatron.config.translate import expert_counts, layer_config


def problems_raised_by(step: Callable[[Any], Any], config: Any) -> list[Problem]:
    """All that `step(config)` refuses, although it stops at the first.

    A message that begins with `field=` is about that field, which then gets its default.
    """
    defaults = {field.name: fields.default_of(field) for field in dataclasses.fields(config)}
    config = copy.copy(config)
    problems: list[Problem] = []
    while True:
        try:
            step(config)
        except ConfigError as error:
            message = str(error)
        else:
            return problems
        field = message.partition("=")[0]
        if field not in defaults:
            typed = PluginOptions.of(config).typed_flags
            flags = [flag for flag in re.findall(r"--[\w-]+", message) if flag in typed]
            return [*problems, Problem(tuple(flags[:1]), message)]
        if any(field in problem.fields for problem in problems):
            return problems
        flags = list(flags_of(config, field))
        problems.append(Problem(tuple(flags), f"{' and '.join(flags)}: {message}", (field,)))
        setattr(config, field, defaults[field])


def refuse_options_without_a_place(config: Any, hybrid: bool = False) -> None:
    """Raise a `ConfigError` for an option of ours that no layer of `config` would follow.

    Args:
        config: Megatron's `TransformerConfig`.
        hybrid: Whether the model is a hybrid stack, if the config does not say so.
    """
    ours = PluginOptions.of(config).moe
    if ours.get("experts_per_layer") and (hybrid or config.is_hybrid_model):
        raise ConfigError("--moe-experts-per-layer is not supported in a hybrid model: drop it")
    if ours and not expert_counts(config):
        raise ConfigError(
            f"{FLAGS[min(ours)]} is given, but no layer is an MoE layer: add --num-experts"
        )


def problems_of(config: Any) -> list[Problem]:
    """What the MoE layers of a `TransformerConfig` would refuse as they are built."""
    problems, rest = fields.problems_of(config), copy.copy(config)
    refused = {name for problem in problems for name in problem.fields}
    for field in dataclasses.fields(config):
        if field.name in refused:
            setattr(rest, field.name, fields.default_of(field))
    return problems + problems_raised_by(_translate, rest)


def _translate(config: Any) -> None:
    expert, tensor = config.expert_model_parallel_size, config.expert_tensor_parallel_size
    for count in sorted({*expert_counts(config).values()}):
        layer = layer_config(config, count)
        try:
            check_layout(expert, tensor, expert * tensor, layer)
        except ConfigError as error:
            flags = "--expert-model-parallel-size and --expert-tensor-parallel-size"
            raise ConfigError(f"{flags}: {error}") from None
