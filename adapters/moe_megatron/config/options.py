"""Our options that Megatron has no flag for: their flags, their variables, and their one value.

`--moe-backend cpp` on one of our launchers means the same as `MOE_MEGATRON_BACKEND=cpp`. A model's
options are read once, and kept on its `TransformerConfig`, which every layer is given.
"""

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from moe_layers import MoEConfig, presets
from moe_layers.attention import settings
from moe_layers.config import EXPERTS_PER_LAYER
from moe_layers.convert.formats.megatron import MEGATRONS_OWN
from moe_layers.options import ConfigError, Option, Rule, as_text, flatten, options_of, suggest

_PREFIX = "MOE_MEGATRON_"
_ATTENTION = "attention."
_ATTRIBUTE = "moe_layers_options"
_OF_MOE = {
    path: option for path, option in options_of(MoEConfig).items() if path not in MEGATRONS_OWN
} | {option.path: option for option in (presets.PRESET, EXPERTS_PER_LAYER)}
_BASE_SPEC = Option(
    "base_spec", str, True, None, Rule("MODULE:NAME of your own spec, which gets our layers")
)
_WITH_MOE_FLAG = _OF_MOE | {_BASE_SPEC.path: _BASE_SPEC}
OPTIONS = _WITH_MOE_FLAG | {_ATTENTION + path: option for path, option in settings.OPTIONS.items()}
FLAGS = {path: f"--moe-{option.flag}" for path, option in _WITH_MOE_FLAG.items()} | {
    _ATTENTION + path: flag for path, flag in settings.FLAGS.items()
}
VARIABLES = {path: _PREFIX + path.replace(".", "_").upper() for path in OPTIONS}


@dataclasses.dataclass(frozen=True)
class PluginOptions:
    """All that our layers take from outside Megatron's config.

    Attributes:
        moe: The MoE layer's options that are set, by path, such as `{"routing.bias": True}`.
        attention: An `AttentionSettings`, or None for Megatron's own attention.
        typed_flags: The flags on the command line. The config alone cannot tell a default from
            the same value typed out, and only the second overrides a preset.
        base_spec: `MODULE:NAME` of the spec that gets our layers, or None for Megatron's choice.
    """

    moe: dict[str, Any] = dataclasses.field(default_factory=dict)
    attention: Any = None
    typed_flags: tuple[str, ...] = ()
    base_spec: str | None = None

    @classmethod
    def read(cls, variables: Mapping[str, str], argv: Iterable[str] = ()) -> "PluginOptions":
        """Parse and check the options.

        Args:
            variables: An environment. Only `MOE_MEGATRON_*` counts, and empty means unset.
            argv: The script's command line.

        Raises:
            ConfigError: For an unknown variable or a value that is not allowed.
        """
        for name in variables:
            if name.startswith(_PREFIX) and name not in VARIABLES.values():
                raise ConfigError(f"{name} is not an option: {suggest(name, VARIABLES.values())}")
        values = {
            path: OPTIONS[path].parse(variables[name], name)
            for path, name in VARIABLES.items()
            if variables.get(name)
        }
        moe = {path: values.pop(path) for path in list(values) if path in _OF_MOE}
        base_spec = values.pop(_BASE_SPEC.path, None)
        attention = {path.removeprefix(_ATTENTION): value for path, value in values.items()}
        typed = tuple(word.partition("=")[0] for word in argv if word.startswith("--"))
        return cls(moe, settings.from_flags(attention), typed, base_spec)

    @classmethod
    def of(cls, config: Any) -> "PluginOptions":
        """Those of a `TransformerConfig`. If it has none yet, it gets this process's."""
        if not hasattr(config, _ATTRIBUTE):
            cls.read(os.environ, sys.argv).attach_to(config)
        options: PluginOptions = getattr(config, _ATTRIBUTE)
        return options

    def attention_flags(self) -> dict[str, str]:
        """The flags that build the sparse attention again, with their values; none without one."""
        values = flatten(self.attention) if self.attention else {}
        return {
            settings.FLAGS[path]: as_text(value)
            for path, value in values.items()
            if value is not None and settings.OPTIONS[path].rule.affects != "speed"
        }

    def attach_to(self, config: Any) -> None:
        """Make these the options of every layer that is built from this `TransformerConfig`."""
        setattr(config, _ATTRIBUTE, self)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Give `parser` a flag for each option."""
    group = parser.add_argument_group("moe-layers")
    for path, option in OPTIONS.items():
        group.add_argument(
            FLAGS[path],
            dest=VARIABLES[path],
            metavar="VALUE",
            help=f"{option.rule.help}: {option.allowed} (or set {VARIABLES[path]})",
        )


def flags_as_variables(
    parser: argparse.ArgumentParser, args: argparse.Namespace, uses_our_layer: bool
) -> dict[str, str]:
    """Check the flags of `add_flags`, and exit with the parser's error if one is wrong.

    Args:
        parser: The parser that gave `args`.
        args: Its result.
        uses_our_layer: Whether the flags can have an effect.

    Returns:
        The environment variables that mean the same.
    """
    variables = {}
    for path, option in OPTIONS.items():
        if (text := getattr(args, VARIABLES[path])) is None:
            continue
        if not uses_our_layer:
            parser.error(f"{FLAGS[path]} would have no effect: add --spec moe_megatron layer_spec")
        try:
            option.parse(text, FLAGS[path])
        except ConfigError as error:
            parser.error(str(error))
        variables[VARIABLES[path]] = text
    return variables
