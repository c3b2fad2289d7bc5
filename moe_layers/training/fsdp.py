"""FSDP2 for models with MoE layers. Split experts are a unit of their own, over their replicas."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from moe_layers.experts.module import Experts
from moe_layers.layer import MoE
from moe_layers.options import ConfigError
from moe_layers.parallel.dtensors import as_dtensor, expert_mesh, part_of
from moe_layers.parallel.groups import Groups, size_of
from moe_layers.parallel.shard import ParameterShard, refuse_unplaced, shard_of, split_parameters

Modules = TypeVar("Modules", nn.Module, list[nn.Module])
_REPLACED = "_moe_layers_replaced"  # set on a parameter whose place a DTensor has taken


def fully_shard(module: Modules, groups: Groups, **options: Any) -> Modules:
    """Shard dense weights over all data ranks, and split experts over their replicas.

    Use it in place of torch's `fully_shard`: on each block and then on the root, before the
    optimizer is built. Every rank must call it.

    Args:
        module: A module or a list of them, which becomes one unit of FSDP.
        groups: The groups that the model's layers were given.
        options: Those of `torch.distributed.fsdp.fully_shard`. A `mesh` of all data ranks, such as
            a 2-D one for HSDP, applies to all but split experts.

    Returns:
        `module`, changed in place. Its parameters are DTensors.

    Raises:
        ConfigError: There is no process group, or the layers or the `mesh` have other ranks.
    """
    if not isinstance(groups, Groups) or groups.data is None or groups.replica is None:
        raise ConfigError(
            f"groups={groups!r} is not allowed: start the ranks with torchrun, call "
            "torch.distributed.init_process_group, and pass Groups.create or Groups.from_mesh"
        )
    roots = nn.ModuleList([module] if isinstance(module, nn.Module) else module)
    split, mesh = split_parameters(roots), options.pop("mesh", None)
    refuse_unplaced(roots)
    if mesh is None:
        mesh = _data_mesh(groups, _device_type(roots, groups))
    if mesh.size() != size_of(groups.data) and "dp_mesh_dims" not in options:
        raise ConfigError(
            f"mesh has {mesh.size()} ranks: "
            f"give one of all {size_of(groups.data)} data ranks, or none"
        )
    if any(size_of(shard.groups.world) != size_of(groups.world) for shard in split.values()):
        raise ConfigError("the model's layers run on other ranks: pass the groups that they have")

    units = list(dict.fromkeys(_units_of_experts(roots, split)))  # layers may share one
    for unit in units:
        _shard_experts(unit, split, mesh.device_type, options)
    if dense := [root for root in roots if root not in units]:
        rest: Any = dense[0] if isinstance(module, nn.Module) else dense
        fsdp.fully_shard(rest, mesh=mesh, **_spreading_experts(options, mesh))
        for root in dense:
            _pass_settings_on(root, [unit for unit in units if isinstance(unit, fsdp.FSDPModule)])
    _reset_as_on_one_process(roots)
    return module


def _device_type(model: nn.Module, groups: Groups) -> str:
    """As in torch, weights on the CPU move to the device that the process group is for."""
    placed = {weight.device.type for weight in model.parameters()} - {"cpu", "meta"}
    if placed or dist.get_backend(groups.data) == "gloo":
        return min(placed, default="cpu")
    return (torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")).type


@functools.cache
def _data_mesh(groups: Groups, device_type: str) -> DeviceMesh:
    return DeviceMesh.from_group(groups.data, device_type, mesh_dim_names=("data",))


def _units_of_experts(
    parent: nn.Module, split: Mapping[Tensor, ParameterShard]
) -> Iterator[nn.Module]:
    """The outermost modules that hold split parameters alone, and that FSDP has not taken yet."""
    for child in parent.children():
        weights = list(child.parameters())
        if weights and all(weight in split for weight in weights):
            if not any(isinstance(inner, fsdp.FSDPModule) for inner in child.modules()):
                yield child
        elif not isinstance(child, fsdp.FSDPModule):
            yield from _units_of_experts(child, split)


def _shard_experts(
    unit: nn.Module,
    split: Mapping[Tensor, ParameterShard],
    device_type: str,
    options: dict[str, Any],
) -> None:
    weights, ignored = set(unit.parameters()), options.get("ignored_params") or set()
    groups = split[next(iter(weights))].groups
    if weights <= ignored:
        return
    if any(_REPLACED in vars(weight) for weight in weights):
        raise ConfigError(
            "two layers share a weight of their split experts, which FSDP would untie: "
            "share the whole module, as in `second.experts = first.experts`"
        )
    # DTensors of the whole shape serve torch's checkpoints. Other code that reads the weights,
    # such as a parametrization, expects this rank's shard.
    bare = [one for one in unit.modules() if isinstance(one, Experts) and one.is_bare]
    if len(bare) == 1 and weights == set(bare[0].parameters()) and size_of(groups.tensor) == 1:
        for name, weight in list(bare[0].named_parameters()):
            if weight not in ignored:
                owner, _, attribute = name.rpartition(".")
                whole = as_dtensor(weight, split[weight], device_type)
                parameter = nn.Parameter(whole, weight.requires_grad)
                setattr(bare[0].get_submodule(owner), attribute, parameter)
                vars(weight)[_REPLACED] = True
        bare[0].mark_parameters()
    # The layer casts the tokens itself, and its scores stay in fp32.
    policy = options.get("mp_policy") or fsdp.MixedPrecisionPolicy()
    policy = dataclasses.replace(policy, cast_forward_inputs=False, output_dtype=None)
    own = {name: value for name, value in options.items() if name != "dp_mesh_dims"}
    if type(own.get("reshard_after_forward")) is int:  # it counts the dense weights' ranks
        own["reshard_after_forward"] = own["reshard_after_forward"] > 1
    mesh = expert_mesh(groups, device_type)["replica"]
    # On one rank, torch divides twice wherever it sums and then divides: in fp16, or if told to.
    if mesh.size() == 1 and (policy.reduce_dtype or policy.param_dtype) == torch.float16:
        policy = dataclasses.replace(policy, reduce_dtype=torch.float32)
    fsdp.fully_shard(unit, mesh=mesh, **_spreading_experts(own | {"mp_policy": policy}, mesh))
    if mesh.size() == 1:
        vars(unit)["set_force_sum_reduction_for_comms"] = lambda enable: None
    # A divide factor counts all data ranks, and backward has divided by the expert ranks already.
    divide, scale = unit.set_gradient_divide_factor, groups.expert_gradient_scale
    vars(unit)["set_gradient_divide_factor"] = lambda factor: divide(factor * scale)  # type: ignore[operator]


def _pass_settings_on(root: nn.Module, units: list[nn.Module]) -> None:
    """How `root` reduces its gradients holds for the units that we made of its experts too."""

    def set_all(setters: list[Callable[..., None]], *arguments: Any, **named: Any) -> None:
        for setter in setters:
            setter(*arguments, **named)

    for name in ("set_gradient_divide_factor", "set_force_sum_reduction_for_comms"):
        vars(root)[name] = functools.partial(set_all, [getattr(m, name) for m in (root, *units)])


def _spreading_experts(options: dict[str, Any], mesh: DeviceMesh) -> dict[str, Any]:
    """FSDP pads dimension 0 to the number of ranks, and there may be far fewer experts."""
    if type(options.get("reshard_after_forward")) is int:
        return options  # torch regroups dimension 0 alone
    users, ranks = options.get("shard_placement_fn"), mesh.shape[-1]

    def placement(weight: Tensor) -> Any:
        chosen, shard = users and users(weight), shard_of(weight)
        if chosen is not None or shard is None:
            return chosen
        return Shard(next((dim for dim, size in enumerate(shard.shape) if size % ranks == 0), 0))

    return options | {"shard_placement_fn": placement}


def _reset_as_on_one_process(model: nn.Module) -> None:
    """On a DTensor, torch's `reset_parameters` draws other numbers for each number of ranks."""
    for module in model.modules():
        sharded = any(isinstance(weight, DTensor) for weight in module.parameters(recurse=False))
        for name in ("reset_parameters", "_reset_parameters"):
            resets = hasattr(type(module), name) and name not in vars(module)
            if sharded and resets and not isinstance(module, MoE):
                vars(module)[name] = functools.partial(_on_whole, module, getattr(module, name))


def _on_whole(module: nn.Module, reset: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Call `reset` while the module's own weights are whole, and keep this rank's parts of them."""
    own: dict[str, Any] = module._parameters
    sharded = {name: weight for name, weight in own.items() if isinstance(weight, DTensor)}
    parts = {name: part_of(weight) for name, weight in sharded.items()}
    for name, part in parts.items():
        whole = part.local.new_zeros(part.whole_shape)
        for here, there in part.pieces:
            whole[there] = part.local[here]
        own[name] = nn.Parameter(whole, sharded[name].requires_grad)
    try:
        result = reset(*arguments, **named)
        for name, part in parts.items():
            for here, there in part.pieces:
                part.local[here] = getattr(module, name).detach()[there]
        return result
    finally:
        own.update(sharded)
