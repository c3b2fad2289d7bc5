"""Patches that our layers need where Megatron has no extension point."""

import contextlib
import functools
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from megatron.core import ModelParallelConfig, dist_checkpointing, optimizer, parallel_state
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.distributed.fsdp.src.megatron_fsdp import MegatronFSDP
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import layer_wise_optimizer, muon
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.moe import upcycling_utils

from moe_layers.compat.registry import patches_of

PATCHES = patches_of("megatron")
_HYBRID, _MAMBA = (f"megatron.core.models.{name}" for name in ("hybrid", "mamba"))
HYBRID_SPECS, HYBRID_MODEL = (
    (f"{_HYBRID}.hybrid_layer_specs", f"{_HYBRID}.hybrid_model:HybridModel")
    if importlib.util.find_spec(_HYBRID)
    else (f"{_MAMBA}.mamba_layer_specs", f"{_MAMBA}.mamba_model:MambaModel")
)
Edit = Callable[[dict[str, Any]], None]


def _edit_arguments(owner: Any, name: str, edit: Edit) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def edited(*arguments: Any, **options: Any) -> Any:
        bound = inspect.signature(stock).bind(*arguments, **options)
        edit(bound.arguments)
        return stock(*bound.args, **bound.kwargs)

    setattr(owner, name, edited)


@PATCHES.permanent(essential=True)
def model_specs(for_gpt: Edit, for_hybrid: Edit, for_prediction: Edit) -> None:
    """`--spec` names one object, before any config exists, and multi-token prediction ignores it.

    Args:
        for_gpt: Changes the arguments of `GPTModel`, which it gets by name.
        for_hybrid: The same for `HybridModel`, or `MambaModel` in 0.16.
        for_prediction: The same for the function that makes the spec of multi-token prediction.
    """
    _edit_arguments(GPTModel, "__init__", for_gpt)
    _edit_arguments(pkgutil.resolve_name(HYBRID_MODEL), "__init__", for_hybrid)
    _edit_arguments(gpt_layer_specs, "get_gpt_mtp_block_spec_for_backend", for_prediction)


@PATCHES.permanent(essential=True)
def checkpoint_save(save: Callable[..., Any]) -> None:
    """A layer cannot reach the optimizer's part of a checkpoint.

    Args:
        save: Replaces `dist_checkpointing.save`, which it gets as its first argument.
    """
    dist_checkpointing.save = functools.partial(save, dist_checkpointing.save)


@PATCHES.permanent(essential=True)
def checkpoint_load(load: Callable[..., Any]) -> None:
    """A layer is not told which checkpoint is being loaded, so it cannot check it.

    Args:
        load: Replaces `dist_checkpointing.load`, which it gets as its first argument.
    """
    dist_checkpointing.load = functools.partial(load, dist_checkpointing.load)


class _WrappedField:
    """A dataclass's field that wraps whatever function it is given, whenever it is given one."""

    def __init__(self, name: str, wrapper: type) -> None:
        self._name, self._wrapper = name, wrapper

    def __set__(self, config: Any, function: Any) -> None:
        vars(config)[self._name] = function

    def __get__(self, config: Any, owner: type | None = None) -> Any:
        function = None if config is None else vars(config).get(self._name)
        if function is not None and not isinstance(function, self._wrapper):
            function = vars(config)[self._name] = self._wrapper(function)
        return function


@PATCHES.permanent(essential=True)
def step_end(wrapper: type) -> None:
    """Only `config.finalize_model_grads_func` marks a step's end, and scripts set it late.

    Args:
        wrapper: A class whose instances are built from that function and called in its place.
    """
    name = "finalize_model_grads_func"
    setattr(ModelParallelConfig, name, _WrappedField(name, wrapper))


def _replace_in_all_modules(function: Any, replacement: Any) -> None:
    """Scripts have imported it by name before they load our spec."""
    for module in list(sys.modules.values()):
        members = getattr(module, "__dict__", {})
        for name in [name for name, member in list(members.items()) if member is function]:
            members[name] = replacement


@PATCHES.permanent(essential=True)
def optimizer_groups(sort: Callable[..., Any], is_matrix: Callable[..., bool]) -> None:
    """A parameter's number of dimensions decides on its optimizer, and no attribute can.

    Args:
        sort: Replaces each function that sorts parameters. It gets that function, the model's
            chunks, the optimizer's config and the other arguments.
        is_matrix: Replaces the layer-wise optimizer's test, and gets it and the parameter.
    """
    groups = optimizer._get_param_groups
    _replace_in_all_modules(groups, functools.partial(sort, groups))
    if test := getattr(layer_wise_optimizer, "is_managed_by_layer_wise_optimizer", None):
        _replace_in_all_modules(test, functools.partial(is_matrix, test))
    if hasattr(muon, "_get_param_groups"):  # 0.16 sorts for Muon in a function of its own
        build = muon.get_megatron_muon_optimizer

        def build_muon(config: Any, model_chunks: Any, *rest: Any, **options: Any) -> Any:
            return sort(
                lambda *_: build(config, model_chunks, *rest, **options), model_chunks, config
            )

        _replace_in_all_modules(build, build_muon)


@PATCHES.permanent(essential=True)
def muon_on_stacks(orthogonalize: Callable[..., Any]) -> None:
    """Muon takes one matrix for each parameter.

    Args:
        orthogonalize: Replaces the method of that name, which it gets as its first argument.
    """
    owner = getattr(optimizer, "emerging_optimizers", muon).TensorParallelMuon
    stock = owner.orthogonalize
    owner.orthogonalize = lambda *arguments, **options: orthogonalize(stock, *arguments, **options)


@PATCHES.permanent(essential=True)
def fsdp_wrappers(check: Callable[..., None]) -> None:
    """The config does not say that FSDP is used, and a layer is not told what wraps it.

    Args:
        check: Gets a wrapper's class and its constructor's arguments, before the constructor runs.
    """

    def checked(build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def check_and_build(self: Any, *arguments: Any, **options: Any) -> None:
            check(type(self), *arguments, *options.values())
            build(self, *arguments, **options)

        return check_and_build

    sharding = [one for one in _BaseDataParallel.__subclasses__() if "Sharded" in one.__name__]
    for wrapper in (MegatronFSDP, *sharding):
        wrapper.__init__ = checked(wrapper.__init__)


@PATCHES.permanent(essential=True)
def upcycling(convert: Callable[..., Any]) -> None:
    """`--moe-use-upcycling` knows only the classes and keys of Megatron's own experts.

    Args:
        convert: Replaces the conversion of a model chunk, which it gets as its first argument.
    """
    stock = upcycling_utils._convert_to_moe_state_dict
    upcycling_utils._convert_to_moe_state_dict = functools.partial(convert, stock)


@PATCHES.scoped(essential=True)
def traceable_model(model: Any) -> Iterator[None]:
    """Megatron compares RNG states around dropout, and caches buffers and angles by length.

    Args:
        model: The `GPTModel` that can be traced within the context.
    """

    def first_angles(angles: Any, length: int, *_: Any, **__: Any) -> Any:
        is_yarn = isinstance(angles, tuple)  # it has a scale too
        return (angles[0][:length], angles[1]) if is_yarn else angles[:length]

    def new_buffer(shape: Any, dtype: torch.dtype, *_: Any, **__: Any) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype)

    with (
        contextlib.ExitStack() as stack,
        mock.patch.object(get_cuda_rng_tracker(), "fork", contextlib.nullcontext),
        mock.patch.object(parallel_state.get_global_memory_buffer(), "get_tensor", new_buffer),
    ):
        for module in model.modules():  # latent attention has one in each layer
            if (rotary := getattr(module, "rotary_pos_emb", None)) is not None:
                uncached = functools.partial(first_angles, rotary(model.max_sequence_length))
                stack.enter_context(mock.patch.object(rotary, "forward", uncached))
        yield
