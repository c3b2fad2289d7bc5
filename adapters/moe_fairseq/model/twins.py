"""The MoE twin of a fairseq model: the same model and flags, plus ours, as `moe_<name>`."""

import dataclasses
import difflib
import functools
import re
from contextvars import ContextVar
from typing import Any, NoReturn

from fairseq import models
from fairseq.dataclass.utils import gen_parser_from_dataclass
from torch import nn

from moe_fairseq.compat import hooks
from moe_fairseq.config import command_line, flags
from moe_fairseq.model import layers, reports
from moe_fairseq.model.positions import extend_positions
from moe_fairseq.model.replacing import replace_layers
from moe_fairseq.model.stacks import Stack
from moe_layers import Groups, MoE, MoEConfig
from moe_layers.options import ConfigError, suggest

# A fine-tuning model builds the pretrained one from that one's saved flags, which have no parallel
# layout.
_outermost_flags: ContextVar[Any] = ContextVar("moe_outermost_flags", default=None)


class MoEModel(nn.Module):
    """What a twin adds to its stock model. It comes first among the twin's bases."""

    @classmethod
    def add_args(cls, parser: Any) -> None:
        """Give `parser` the stock model's flags, and ours."""
        super().add_args(parser)  # type: ignore[misc]
        gen_parser_from_dataclass(parser, flags.MoEFlags(), delete_default=True)

    @classmethod
    def build_model(cls, args: Any, task: Any) -> Any:
        """Build the stock model for `task`, and replace the layers that `args` select."""
        parallel = args if (outer := _outermost_flags.get()) is None else outer
        token, loaded = _outermost_flags.set(parallel), set[nn.Module]()
        try:
            with hooks.loaded_weights(loaded.add):
                model = super().build_model(args, task)  # type: ignore[misc]
        finally:
            _outermost_flags.reset(token)
        if not isinstance(model, MoEModel):  # some stock models build their own class by its name
            built = type(model)
            model.__class__ = cls if built in cls.__bases__ else _twin_class(built)
        replace_layers(model, args, parallel, loaded, cls._add_moe)
        return model

    @staticmethod
    def _add_moe(stack: Stack, index: int, config: MoEConfig, groups: Groups | None) -> None:
        layer = stack.layers[index]
        layers.add_moe(layer, MoE(config, groups, init=layers.init_like(layer)))

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """The stock result. If that is `(output, extra)`, `l_aux` has each layer's balance loss."""
        with reports.collecting() as collected:
            result = super().forward(*arguments, **options)
        if type(result) is tuple and len(result) == 2 and isinstance(result[1], dict):
            # For training loops of one's own; the `moe` branch has the same key.
            return result[0], result[1] | {"l_aux": [one.balance_loss for _, one in collected]}
        return result

    def __prepare_scriptable__(self) -> NoReturn:
        raise ConfigError("TorchScript is not supported: use torch.compile or `moe-layers export`")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        def holding(keys: Any, part: str) -> set[str]:
            found = (re.match(rf"{re.escape(prefix)}(.+?)\.{part}\.", key) for key in keys)
            return {match[1] for match in found if match}

        own = self.state_dict(prefix=prefix)
        for here, there in (("moe_layer", "fc1"), ("fc1", "moe_layer")):
            if differing := holding(own, here) & holding(state_dict, there):
                kinds = {"moe_layer": "an MoE layer", "fc1": "dense"}
                or_upcycle = ", or give it experts with `moe-layers upcycle`" * (there == "fc1")
                raise ConfigError(
                    f"{min(differing)} is {kinds[here]} here and {kinds[there]} in the checkpoint: "
                    f"use the --moe-freq that it was trained with{or_upcycle}"
                )
        extend_positions(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _twin_class(stock: type) -> type:
    return type(f"MoE{stock.__name__}", (MoEModel, stock), {"__module__": __name__})


def register_moe_model(name: str) -> type:
    """Give a registered fairseq model a twin that takes our MoE and sparse attention flags.

    The twin is the model `moe_<name>`, and each architecture `X` of the model becomes `moe_X`. A
    second call changes nothing.

    Args:
        name: What `fairseq.models.register_model` was given. The model must keep fairseq's
            transformer layers, or subclasses of them, in lists.

    Returns:
        The twin's class.

    Raises:
        ConfigError: No model has this name, or it is a twin already.
    """
    if name not in models.MODEL_REGISTRY:
        hint = suggest(str(name), models.MODEL_REGISTRY)
        raise ConfigError(f"no fairseq model is registered as {name!r}: {hint}")
    if issubclass(stock := models.MODEL_REGISTRY[name], MoEModel):
        raise ConfigError(f"the model {name!r} takes our flags already: use it as it is")
    if f"moe_{name}" not in models.MODEL_REGISTRY:
        if config := models.MODEL_DATACLASS_REGISTRY.get(name):
            bases = (flags.MoEFlags, config)
            config = dataclasses.make_dataclass(f"MoE{config.__name__}", [], bases=bases)
        models.register_model(f"moe_{name}", dataclass=config)(_twin_class(stock))
    register_architectures()
    twin: type = models.MODEL_REGISTRY[f"moe_{name}"]
    return twin


def register_architectures() -> None:
    """Give each twin all the architectures that its stock model has by now."""
    for model, names in [*models.ARCH_MODEL_INV_REGISTRY.items()]:
        if issubclass(models.MODEL_REGISTRY.get(f"moe_{model}", object), MoEModel):
            for name in names:
                if f"moe_{name}" not in models.ARCH_MODEL_REGISTRY:
                    register = models.register_model_architecture(f"moe_{model}", f"moe_{name}")
                    register(models.ARCH_CONFIG_REGISTRY[name])


def why_unknown(arch: str) -> str | None:
    """Why `arch`, which starts with `moe_`, cannot be built, with the remedy. None if it can."""
    register_architectures()
    if arch in models.ARCH_MODEL_REGISTRY:
        return None
    stock = arch.removeprefix("moe_")
    if model := models.ARCH_MODEL_NAME_REGISTRY.get(stock):
        return (
            f"{stock} has no MoE twin. If it is built on fairseq's transformer layers, pass a "
            f'--user-dir that calls moe_fairseq.register_moe_model("{model}")'
        )
    twins = [name for name in models.ARCH_MODEL_REGISTRY if name.startswith("moe_")]
    close = "".join(f", or use {name}" for name in difflib.get_close_matches(arch, twins, 1, 0.85))
    return f"{arch} is not registered: pass the --user-dir (user_dir=) that defines it{close}"


hooks.command_line(functools.partial(command_line.check_arch, why_unknown), command_line.complete)
