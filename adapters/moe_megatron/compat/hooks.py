"""Patches that our layers need where Megatron has no extension point."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from megatron.core import ModelParallelConfig, dist_checkpointing, parallel_state
from megatron.core.tensor_parallel import get_cuda_rng_tracker

from moe_layers.compat.registry import patches_of

PATCHES = patches_of("megatron")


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


@PATCHES.scoped(essential=True)
def traceable_model(model: Any) -> Iterator[None]:
    """Megatron compares RNG states around dropout, and caches buffers and angles by length.

    Args:
        model: The `GPTModel` that can be traced within the context.
    """
    uncached: Any = contextlib.nullcontext()
    if (rotary := getattr(model, "rotary_pos_emb", None)) is not None:
        angles = rotary(model.max_sequence_length)
        uncached = mock.patch.object(rotary, "forward", lambda length, *_, **__: angles[:length])

    def new_buffer(shape: Any, dtype: torch.dtype, *_: Any, **__: Any) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype)

    with (
        uncached,
        mock.patch.object(get_cuda_rng_tracker(), "fork", contextlib.nullcontext),
        mock.patch.object(parallel_state.get_global_memory_buffer(), "get_tensor", new_buffer),
    ):
        yield
