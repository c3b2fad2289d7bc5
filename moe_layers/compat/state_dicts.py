"""Patches for the code that saves a `state_dict()`: torch's distributed checkpoints, and PEFT.

A rank's state dict holds its shards as plain tensors, which that code takes for copies of one
tensor, so it would keep one rank's experts. We know a shard by its memory.
"""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from moe_layers import stamp
from moe_layers.compat.imports import replacing, when_imported
from moe_layers.compat.registry import patches_of
from moe_layers.options import ConfigError
from moe_layers.parallel.dtensors import as_dtensor, fits_dtensor, local_of
from moe_layers.parallel.groups import is_dtensor
from moe_layers.parallel.shard import ParameterShard, for_this_rank, split_tensors

PATCHES = patches_of("torch")
_DCP = "torch.distributed.checkpoint"
_layers = weakref.WeakSet[nn.Module]()
_optimizers = weakref.WeakSet[Optimizer]()


def watch(layer: nn.Module) -> None:
    """From now on, recognise this layer's split experts in any state dict."""
    _layers.add(layer)
    experts_in_distributed_checkpoints()
    protect_experts_from_peft()


def _memory(value: Any) -> tuple[Any, ...] | None:
    if type(value) not in (Tensor, nn.Parameter) and not is_dtensor(value):
        return None
    local = local_of(value)
    address = local.layout == torch.strided and local.data_ptr()  # 0 if it has no memory
    return (address, value.shape) if address else None


def watched_shards() -> dict[Tensor, ParameterShard]:
    """The split tensors of all live layers, for torch's functions that are not given the model."""
    return {tensor: shard for layer in _layers for tensor, shard in split_tensors(layer).items()}


class _Shards:
    """Those of all live layers and their optimizers, but for what is a whole DTensor already."""

    def __init__(self) -> None:
        split = {
            tensor: shard
            for tensor, shard in watched_shards().items()
            if not (is_dtensor(tensor) and tensor.shape == shard.whole_shape)
        }
        self._known = {_memory(tensor): shard for tensor, shard in split.items()}
        for optimizer in _optimizers:
            for weight, shard in split.items():
                for value in pytree.tree_leaves(optimizer.state.get(weight, {})):
                    if isinstance(value, Tensor) and value.dim():
                        self._known[_memory(value)] = shard
        self._known.pop(None, None)
        self._shapes = {shard.shape for shard in watched_shards().values()}

    def of(self, value: Any) -> ParameterShard | None:
        return self._known.get(_memory(value)) if self._known else None

    def is_copy(self, state: Mapping[Any, Any], key: Any) -> bool:
        """Without a stamp beside it, only its name and its shape tell."""
        prefix, found, name = str(key).rpartition("experts.")
        is_named = bool(found) and name in ("w_in", "w_out") and prefix + stamp.KEY not in state
        value = state[key]
        return is_named and type(value) is Tensor and tuple(value.shape) in self._shapes

    def whole(self, key: Any, value: Any) -> Any:
        """A shard as a DTensor of the whole shape; anything else as it is."""
        if (shard := self.of(value)) is None:
            return value
        if not fits_dtensor(value, shard):
            raise ConfigError(
                f"{key} is split over ranks in a way that {_DCP} cannot describe: "
                "use moe_layers.save_checkpoint and load_checkpoint"
            )
        return as_dtensor(value, shard, value.device.type)

    def all_whole(self, state: Any, key: Any = "") -> Any:
        """`state` with `whole` tensors and their stamps. Only containers that change are copied."""
        if isinstance(state, list | tuple):
            items = [self.all_whole(value, key) for value in state]
            if all(a is b for a, b in zip(items, state, strict=True)):
                return state
            if isinstance(state, tuple):
                raise ConfigError(
                    f"{key} is a tuple, of which {_DCP} would keep one rank's: use a dict or a list"
                )
            return items
        if not isinstance(state, Mapping):
            return self.whole(key, state)
        found = {name: self.all_whole(value, name) for name, value in state.items()}
        for name, value in state.items():
            if _is_one_ranks_stamp(name, value):
                _refuse_copies(found, name.removesuffix(stamp.KEY) + "experts.")
                found[name] = stamp.without_shard(value)
            elif self.is_copy(found, name):
                _refuse_copies({name: value}, name)
        return state if all(found[name] is state[name] for name in state) else found


def first_shard_in(state: Any) -> str | None:
    """The path of a tensor in the nested `state` of which other ranks hold other parts, if any."""
    shards = _Shards()
    for path, value in pytree.tree_flatten_with_path(state)[0]:
        key = getattr(path[-1], "key", None)
        is_sharded = is_dtensor(value) and local_of(value).shape != value.shape
        is_split = shards.of(value) or shards.is_copy({key: value}, key)
        if is_sharded or is_split or _is_one_ranks_stamp(key, value):
            return pytree.keystr(path)
    return None


def _is_one_ranks_stamp(key: Any, value: Any) -> bool:
    is_stamp = isinstance(key, str) and type(value) is Tensor and stamp.is_stamp(key, value)
    return is_stamp and stamp.decode(value, key)[1] is not None


def _refuse_copies(state: Mapping[Any, Any], prefix: str) -> None:
    for key, value in state.items():
        stacked = isinstance(value, Tensor) and value.dim() == 3
        if stacked and str(key).startswith(prefix) and not is_dtensor(value):
            raise ConfigError(
                f"{key} is a copy of one rank's experts, so {_DCP} would lose the others: pass "
                "the state dict of a model that still exists, or use moe_layers.save_checkpoint"
            )


@PATCHES.permanent(essential=True)
def experts_in_distributed_checkpoints() -> None:
    """`dcp.save`, `dcp.load` and `get_state_dict` see shards and their moments as DTensors."""
    _patch_optimizers()
    when_imported(f"{_DCP}.state_dict_saver", _patch_saving)
    when_imported(f"{_DCP}.default_planner", _patch_loading)
    stamps_in_set_state_dict()


def _patch_optimizers() -> None:
    @replacing(Optimizer, "state_dict")
    def _(original: Any, optimizer: Optimizer) -> Any:
        _optimizers.add(optimizer)
        return original(optimizer)

    @replacing(Optimizer, "load_state_dict")
    def _(original: Any, optimizer: Optimizer, state_dict: dict[str, Any]) -> Any:
        result, split = original(optimizer, state_dict), watched_shards()
        for weight, state in optimizer.state.items():
            for kind, value in state.items() if weight in split else ():
                own = functools.partial(for_this_rank, own=weight, shard=split[weight])
                state[kind] = pytree.tree_map(own, value)
        return result


def _patch_saving(module: Any) -> None:
    @replacing(module, "_stateful_to_state_dict")
    def _(original: Any, state_dict: Any) -> Any:
        return _Shards().all_whole(original(state_dict))

    @replacing(module, "_save_state_dict")  # `dcp.save_state_dict` comes here directly
    def _(original: Any, state_dict: Any, *rest: Any, **options: Any) -> Any:
        return original(_Shards().all_whole(state_dict), *rest, **options)


def _patch_loading(module: Any) -> None:
    @replacing(module, "create_default_local_load_plan")
    def _(original: Any, state_dict: Any, metadata: Any, *rest: Any, **options: Any) -> Any:
        shards = _Shards()
        for key, value in state_dict.items():  # the planner's own dict, from which it resolves
            size = getattr(metadata.state_dict_metadata.get(key), "size", None)
            if (shard := shards.of(value)) and size == shard.whole_shape:
                state_dict[key] = shards.whole(key, value)
        plan = original(state_dict, metadata, *rest, **options)
        _refuse_missing_experts(state_dict, metadata, plan)
        return plan


def _refuse_missing_experts(state_dict: Mapping[str, Any], metadata: Any, plan: Any) -> None:
    """torch reads the parts that it finds, and leaves the rest of a tensor as it was."""
    read = Counter[str]()
    for item in plan.items:
        read[item.dest_index.fqn] += math.prod(item.lengths)
    for key, value in state_dict.items():
        is_saved = "experts." in key and key in metadata.state_dict_metadata
        if is_saved and is_dtensor(value) and read[key] < local_of(value).numel():
            raise ConfigError(
                f"the checkpoint lacks this rank's part of {key}: it was saved by some ranks "
                "alone. Call dcp.save on every rank, without no_dist"
            )


@PATCHES.permanent(essential=True)
def stamps_in_set_state_dict() -> None:
    """torch's `set_state_dict` knows only parameters and buffers, so under DDP or `torch.compile`
    it would miss our stamps and attention layouts. Its `full_state_dict` gathers only DTensors.
    """
    when_imported(f"{_DCP}.state_dict", _patch_state_dict)


def _patch_state_dict(module: Any) -> None:
    def entries(model: nn.Module, kind: str) -> Iterator[tuple[str, nn.Module, str]]:
        for path, inner in model.named_modules():
            for name in getattr(inner, kind, ()) if hasattr(type(inner), kind) else ():
                yield f"{path}.{name}".removeprefix("."), inner, name

    @replacing(module, "_iterate_valid_model_state")
    def _(original: Any, model: nn.Module, *rest: Any, **options: Any) -> Iterator[Any]:
        yield from original(model, *rest, **options)
        for key, inner, name in entries(model, "_plain_state"):
            yield key, inner._plain_state[name].for_state_dict()  # type: ignore[index, union-attr]

    @replacing(module, "_load_model_state_dict")
    def _(original: Any, model: nn.Module, state_dict: dict[str, Any], info: Any) -> Any:
        for key, _, _ in entries(model, "_stamps"):  # which bare weights lack
            (plain,) = module._get_fqns(model, key)
            (own,) = module._get_fqns(model, key, skip_ddp_prefix=False, skip_compiler_prefix=False)
            if plain in state_dict:
                state_dict[own] = state_dict.pop(plain)
        return original(model, state_dict, info)

    @replacing(module, "_maybe_full_or_cpu_state_dict")
    def _(original: Any, state_dict: dict[str, Any], info: Any) -> Any:
        copies = info.full_state_dict or info.cpu_offload
        return original(_Shards().all_whole(state_dict) if copies else state_dict, info)


@patches_of("peft").permanent(essential=True)
def protect_experts_from_peft() -> None:
    """`save_pretrained` would write the LoRA factors of one rank's experts, and is refused."""
    when_imported("peft.peft_model", _patch_peft)


def _patch_peft(module: Any) -> None:
    @replacing(module, "get_peft_model_state_dict")
    def _(original: Any, *arguments: Any, **options: Any) -> Any:
        state, shards = original(*arguments, **options), _Shards()
        for key in (key for key, value in state.items() if shards.of(value)):
            raise ConfigError(
                f"{key} serves only this rank's experts: save with moe_layers.save_checkpoint. "
                "For PEFT's own files, load that checkpoint on one process, and save it there"
            )
        return state
