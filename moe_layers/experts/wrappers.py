"""Modules that others put around a layer's experts or its router, such as PEFT's."""

from dataclasses import replace
from typing import TypeVar, cast

from torch import Tensor, nn

from moe_layers.experts.module import Experts
from moe_layers.parallel.shard import ParameterShard, set_shard

Inner = TypeVar("Inner", bound=nn.Module)


def inside(module: nn.Module, kind: type[Inner]) -> Inner:
    """For reading attributes: `module` itself if it has them, or else the `kind` that it wraps."""
    if hasattr(module, "groups"):
        return cast(Inner, module)
    return next(inner for inner in module.modules() if isinstance(inner, kind))


def mark_wrappers_parameters(wrapper: nn.Module) -> dict[str, ParameterShard]:
    """Give shards to what a wrapper adds to split experts, since it serves this rank's alone."""
    held = [inner for inner in wrapper.modules() if isinstance(inner, Experts)]
    if not held or not held[0].groups.splits_experts:
        return {}
    own, found = {weight for experts in held for weight in experts.parameters()}, {}
    for name, weight in wrapper.named_parameters():
        if weight not in own:
            found[name] = _shard(held[0], name.split("."), weight)
            set_shard(weight, found[name])
    return found


def _shard(experts: Experts, path: list[str], weight: Tensor) -> ParameterShard:
    """PEFT's factor A is [experts x rank, in], and its factor B is [out, rank x experts]."""
    shard = experts.shard_of_added(weight)
    if weight.dim() != 2 or shard.tensor_size > 1 or not {"lora_A", "lora_B"} & {*path}:
        return shard
    (rows, columns), ranks = weight.shape, shard.expert_size
    if "lora_A" in path:
        return replace(shard, whole_shape=(rows * ranks, columns), has_place=True)
    # The expert ranks split dimension 1 in sections here, as tensor ranks do in `w_in`.
    return ParameterShard(
        whole_shape=(rows, columns * ranks), sections=columns // len(experts.shard.experts),
        tensor_rank=shard.expert_rank, tensor_size=ranks, groups=shard.groups,
    )  # fmt: skip
