"""Megatron's optimizers on stacked experts.

Megatron sorts parameters by their number of dimensions: Muon takes the matrices, and muP and weight
decay spare the vectors. Stacking adds a dimension, so it is shown one expert while it sorts them.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import optimizer
from megatron.core.optimizer import muon
from torch import Tensor

from moe_layers.options import ConfigError
from moe_layers.parallel.shard import shard_of
from moe_megatron.compat import INSTALL_MUON, hooks

# Muon is applied to each expert's matrix, and the others work element by element.
_SUPPORTED = ("adam", "sgd", "lion", "muon", "dist_muon")
_hidden: dict[Tensor, Tensor] = {}  # the whole data of each parameter that shows one expert


def _is_stacked(weight: Tensor) -> bool:
    return (shard := shard_of(weight)) is not None and shard.has_place


def refuse(config: Any) -> None:
    """Raise a `ConfigError`, which begins with the flag, for an optimizer that would not work."""
    if config.optimizer not in _SUPPORTED:
        raise ConfigError(
            f"--optimizer {config.optimizer} cannot update moe_megatron's stacked experts one by "
            f"one: use one of {', '.join(_SUPPORTED)}"
        )
    if "muon" in config.optimizer and getattr(config, "muon_tp_mode", None) == "layer_sharded":
        raise ConfigError(
            "--muon-tp-mode layer_sharded cannot update moe_megatron's stacked experts: "
            "use blockwise, duplicated or distributed"
        )


def _mark_embedding_copies(model_chunks: list[Any]) -> None:
    """Megatron leaves MTP's copy on a later stage to Muon, while Adam updates the original."""
    for weight in (one for chunk in model_chunks for one in chunk.parameters()):
        if getattr(weight, "shared_embedding", False):
            weight.is_embedding_or_output_parameter = True


def _sort_parameters(
    stock: Callable[..., Any], model_chunks: list[Any], config: Any, *rest: Any, **options: Any
) -> Any:
    """The stacks come back when the innermost call ends, before any master weight is made."""
    stacked = [one for chunk in model_chunks for one in chunk.parameters() if _is_stacked(one)]
    if stacked:
        refuse(config)
    if "muon" in config.optimizer:
        _mark_embedding_copies(model_chunks)
    for weight in stacked:
        if weight not in _hidden:
            _hidden[weight], weight.data = weight.data, weight.data[0]
    try:
        return stock(model_chunks, config, *rest, **options)
    finally:
        while _hidden:
            weight, whole = _hidden.popitem()
            weight.data = whole


def _one_expert(weight: Tensor) -> Tensor:
    """The first expert's part, with the attributes that Megatron's own expert would have."""
    expert = weight.detach()[0]
    vars(expert).update(vars(weight))
    vars(expert)["partition_dim"] = max(getattr(weight, "partition_dim", -1) - 1, -1)
    return expert


def _is_matrix(stock: Callable[[Tensor], bool], weight: Tensor) -> bool:
    return stock(_one_expert(weight) if _is_stacked(weight) and weight not in _hidden else weight)


def _orthogonalize(
    stock: Callable[..., Tensor], muon: Any, weight: Tensor, momentum: Tensor, /, **options: Any
) -> Tensor:
    if weight.dim() != 3:  # a master weight has no shard, but only ours get here with 3
        return stock(muon, weight, momentum, **options)
    expert = _one_expert(weight)
    return torch.stack([stock(muon, expert, matrix, **options) for matrix in momentum])


def muon_builder() -> Callable[..., Any]:
    """Megatron's function that builds Muon from an `OptimizerConfig` and the model's chunks."""
    owner = getattr(optimizer, "emerging_optimizers", muon)
    if not owner.HAVE_EMERGING_OPTIMIZERS:
        raise ConfigError(f"Megatron's Muon lacks a package: run `{INSTALL_MUON}`")
    build: Callable[..., Any] = (
        muon.get_megatron_muon_optimizer if owner is muon else optimizer.get_megatron_optimizer
    )
    return build


def install() -> None:
    """Make Megatron's optimizers treat each stacked expert as they treat one of their own."""
    hooks.optimizer_groups(_sort_parameters, _is_matrix)
    hooks.muon_on_stacks(_orthogonalize)
