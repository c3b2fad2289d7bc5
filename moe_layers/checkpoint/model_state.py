"""A model's state as checkpoints store it: with whole tensors, and no trace of any wrapper."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layers import stamp
from moe_layers.options import ConfigError
from moe_layers.parallel.groups import is_dtensor, size_of
from moe_layers.parallel.shard import ParameterShard, refuse_unplaced, shards_in, split_tensors

Value = TypeVar("Value")
# What `torch.compile` and `checkpoint_wrapper` insert into the names of a module's parameters.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped(model: nn.Module) -> nn.Module:
    """Take DDP and `torch.compile` off a model's root.

    Args:
        model: the module that the training loop calls.

    Returns:
        The module inside.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: pass the module")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def plain_name(name: str) -> str:
    """Take the wrappers of inner modules out of a name.

    Args:
        name: a parameter's name, or a key of a state dict.

    Returns:
        The name that it has in the same model without wrappers.
    """
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def by_plain_name(values: Mapping[str, Value]) -> dict[str, Value]:
    """Apply `plain_name` to every key.

    Args:
        values: a state dict, or anything else that has its keys.

    Returns:
        The same values under their plain names.
    """
    return {plain_name(name): value for name, value in values.items()}


def split_keys(model: nn.Module) -> dict[str, ParameterShard]:
    """Find the entries of a state dict that hold only this rank's part of a tensor.

    Args:
        model: any module, wrapped or not.

    Returns:
        Their shards, by the keys of `model.state_dict()`.

    Raises:
        ConfigError: a split parameter could not be saved whole.
    """
    split = split_tensors(model)
    if not split:
        return {}
    refuse_unplaced(model, frozen_too=True)
    named: dict[str, Tensor] = by_plain_name(dict(model.named_buffers(remove_duplicate=False)))
    named |= by_plain_name(dict(model.named_parameters(remove_duplicate=False)))
    found = {}
    for key, value in model.state_dict(keep_vars=True).items():
        # A state dict hook may rename an entry or copy it. One that does both is refused below.
        parameter = value if isinstance(value, nn.Parameter) else named.get(plain_name(key))
        if parameter is not None and parameter in split:
            found[key] = parameter
    stored = set(found.values())
    for name, parameter in named.items():
        if parameter in split and parameter.requires_grad and parameter not in stored:
            raise ConfigError(
                f"{name} is split over ranks, and state_dict(keep_vars=True) does not hold it: "
                "remove the state dict hook that replaces it"
            )
    return {key: split[parameter] for key, parameter in found.items()}


def whole_stamps(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Make the version stamps that go with gathered weights.

    Args:
        state: one rank's `state_dict()`.

    Returns:
        Each MoE layer's stamp without this rank's shard, by its key.
    """
    return {
        key: stamp.without_shard(value)
        for key, value in state.items()
        if stamp.is_stamp(key, value)
    }


def layout_of(model: nn.Module) -> dict[str, int]:
    """Describe a model's parallel layout.

    Args:
        model: any module, wrapped or not.

    Returns:
        The sizes `ranks`, `expert` and `tensor`.
    """
    shards = shards_in(model).values()
    return {
        "ranks": dist.get_world_size() if dist.is_initialized() else 1,
        "expert": max((size_of(shard.groups.expert) for shard in shards), default=1),
        "tensor": max((size_of(shard.groups.tensor) for shard in shards), default=1),
    }


def names_of_parameters(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[list[str]]:
    """Name what an optimizer trains.

    Args:
        model: holds all of those parameters.
        optimizer: any optimizer.

    Returns:
        For each parameter group, the plain names of its parameters.
    """
    names: dict[Tensor, str] = {
        weight: plain_name(name) for name, weight in model.named_parameters()
    }
    if any(p not in names for group in optimizer.param_groups for p in group["params"]):
        raise ConfigError(
            "the optimizer trains a tensor that is not in the model: pass one module that holds "
            "them all, such as an nn.ModuleDict"
        )
    return [[names[weight] for weight in group["params"]] for group in optimizer.param_groups]


def refuse_unlike(
    key: str, state: Any, weight: Tensor, split: Mapping[Tensor, ParameterShard]
) -> None:
    """Refuse optimizer state that could not be cut as its parameter is.

    Args:
        key: what the error calls it.
        state: a tensor of the optimizer's, or a saved one.
        weight: its parameter.
        split: the model's `split_parameters`.
    """
    if weight in split or is_dtensor(weight):
        shapes = [(), weight.shape, *([split[weight].whole_shape] if weight in split else [])]
        if tuple(state.shape) not in map(tuple, shapes):
            raise ConfigError(
                f"{key} is not shaped like its parameter, so it cannot be resharded: "
                "use an optimizer that keeps a number for each weight, such as AdamW"
            )


def generators() -> dict[str, Any]:
    """List the random generators that dropout and the router's noise draw from.

    Returns:
        By device type, the module that has `get_rng_state` and `set_rng_state`.
    """
    return {"cpu": torch} | ({"cuda": torch.cuda} if torch.cuda.is_initialized() else {})
