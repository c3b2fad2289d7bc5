"""Lets our attention layouts in where transformers has no extension point."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from transformers import PreTrainedModel, core_model_loading
from transformers.trainer_callback import CallbackHandler

from moe_transformers.compat import PATCHES


@PATCHES.permanent(essential=True)
def layouts_from_config(build: Callable[[Any], None]) -> None:
    """`from_pretrained` loads only into modules that the model's constructor has made."""
    stock = PreTrainedModel.post_init

    @functools.wraps(stock)
    def post_init(model: Any) -> None:
        stock(model)
        build(model)

    PreTrainedModel.post_init = post_init


@PATCHES.permanent(essential=True)
def layouts_from_checkpoint(
    names: tuple[str, ...],
    take: Callable[[Any, str, Any], bool],
    around: Callable[[Any, Any], AbstractContextManager[None]],
) -> None:
    """`from_pretrained` never calls `load_state_dict`, and cannot initialise our modules.

    `take` is also offered the tensors that end in one of `names` and are bound for the disk,
    from where only parameters and buffers return.
    """
    offload = core_model_loading.offload_and_maybe_resave_param
    assign, stock = core_model_loading.set_param_for_module, PreTrainedModel._finalize_model_loading

    @functools.wraps(assign)
    def set_param_for_module(model: Any, key: str, value: Any, *rest: Any, **options: Any) -> None:
        if not take(model, key, value):
            assign(model, key, value, *rest, **options)

    @functools.wraps(offload)
    def offload_param(key: str, value: Any, loading_info: Any, *rest: Any, **options: Any) -> Any:
        if key.endswith(names):
            vars(loading_info).setdefault("_moe_layers_offloaded", {})[key] = value
        return offload(key, value, loading_info, *rest, **options)

    @functools.wraps(stock)
    def finalize(model: Any, load_config: Any, loading_info: Any) -> Any:
        for key, value in vars(loading_info).pop("_moe_layers_offloaded", {}).items():
            take(model, key, value)
        with around(model, loading_info):
            return stock(model, load_config, loading_info)

    core_model_loading.set_param_for_module = set_param_for_module
    core_model_loading.offload_and_maybe_resave_param = offload_param
    PreTrainedModel._finalize_model_loading = staticmethod(finalize)


@PATCHES.permanent(essential=True)
def layouts_from_meta(around: Callable[[Any], AbstractContextManager[None]]) -> None:
    """After `to_empty`, a model initialises only the kinds of module that it knows."""
    stock = PreTrainedModel.initialize_weights

    @functools.wraps(stock)
    def initialize_weights(model: Any) -> None:
        with around(model):
            stock(model)

    PreTrainedModel.initialize_weights = initialize_weights


@PATCHES.permanent(essential=True)
def indexers_in_trainer(callbacks_for: Callable[[Any], list[Any]]) -> None:
    """A `Trainer` that was not given our callback would never end the dense stage."""
    stock = CallbackHandler.__init__

    @functools.wraps(stock)
    def __init__(handler: Any, callbacks: Any, model: Any, *rest: Any, **options: Any) -> None:
        # Ours come first, so that those which report see what they add to the log.
        stock(handler, [*callbacks_for(model), *callbacks], model, *rest, **options)

    CallbackHandler.__init__ = __init__
