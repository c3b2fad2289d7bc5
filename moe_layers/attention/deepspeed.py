"""DeepSpeed's `sparse_attention` JSON section."""

from collections.abc import Mapping
from typing import Any

from moe_layers.attention.patterns import MODES, Layout
from moe_layers.options import ConfigError, options_of, suggest


def from_deepspeed(section: Mapping[str, Any]) -> Layout:
    """The layout of that section, or of a whole config that holds one.

    DeepSpeed ignored the keys of other modes, and its own example lists them all. So they are
    accepted here; a key that no mode knows is refused.
    """
    if isinstance(section, Mapping):
        section = section.get("sparse_attention", section)
    if not isinstance(section, Mapping):
        raise ConfigError(f"section={section!r} is not allowed: use the parsed JSON, a dict")
    values = dict(section)
    mode = values.pop("mode", "fixed")
    if mode not in MODES:
        raise ConfigError(f"mode={mode!r} is not known: {suggest(str(mode), MODES)}")
    known = {name for kind in MODES.values() for name in options_of(kind)}
    for name in values.keys() - known:
        raise ConfigError(f"{name} is not a key of sparse_attention: {suggest(name, known)}")
    if mode == "bigbird":
        values.setdefault("num_random_blocks", 0)  # the JSON's default, unlike the class's
    return MODES[mode](**{name: values[name] for name in options_of(MODES[mode]) if name in values})
