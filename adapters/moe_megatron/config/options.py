"""Our options that Megatron has no flag for.

The stock script takes no extra flags, so they travel by environment: the launcher turns
`--moe-backend cpp` into `MOE_MEGATRON_BACKEND=cpp`.
"""

import argparse
import os
from typing import Any

from moe_layers import MoEConfig, presets
from moe_layers.attention import settings
from moe_layers.config import EXPERTS_PER_LAYER
from moe_layers.convert.formats.megatron import MEGATRONS_OWN
from moe_layers.options import ConfigError, options_of, suggest

_PREFIX = "MOE_MEGATRON_"
_ATTENTION = "attention."
_OF_MOE = {
    path: option for path, option in options_of(MoEConfig).items() if path not in MEGATRONS_OWN
} | {option.path: option for option in (presets.PRESET, EXPERTS_PER_LAYER)}
OPTIONS = _OF_MOE | {_ATTENTION + path: option for path, option in settings.OPTIONS.items()}
FLAGS = {path: f"--moe-{option.flag}" for path, option in _OF_MOE.items()} | {
    _ATTENTION + path: flag for path, flag in settings.FLAGS.items()
}
VARIABLES = {path: _PREFIX + path.replace(".", "_").upper() for path in OPTIONS}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("moe-layers")
    for path, option in OPTIONS.items():
        group.add_argument(
            FLAGS[path],
            dest=VARIABLES[path],
            metavar="VALUE",
            help=f"{option.rule.help}: {option.allowed} (or set {VARIABLES[path]})",
        )


def export(parser: argparse.ArgumentParser, args: argparse.Namespace, uses_our_layer: bool) -> None:
    """Check the flags, and pass them on to the layer."""
    for path, option in OPTIONS.items():
        if (text := getattr(args, VARIABLES[path])) is None:
            continue
        if not uses_our_layer:
            parser.error(f"{FLAGS[path]} would have no effect: add --spec moe_megatron layer_spec")
        try:
            option.parse(text, FLAGS[path])
        except ConfigError as error:
            parser.error(str(error))
        os.environ[VARIABLES[path]] = text


def _from_environment() -> dict[str, Any]:
    for name in os.environ:
        if name.startswith(_PREFIX) and name not in VARIABLES.values():
            raise ConfigError(f"{name} is not an option: {suggest(name, VARIABLES.values())}")
    return {
        path: OPTIONS[path].parse(os.environ[name], name)
        for path, name in VARIABLES.items()
        if os.environ.get(name)
    }


def from_environment() -> dict[str, Any]:
    """The MoE layer's options that are set, by path."""
    return {path: value for path, value in _from_environment().items() if path in _OF_MOE}


def attention_settings() -> Any:
    """An `AttentionSettings`, or None for Megatron's own attention."""
    given = {path: value for path, value in _from_environment().items() if path not in _OF_MOE}
    return settings.from_flags(
        {path.removeprefix(_ATTENTION): value for path, value in given.items()}
    )
