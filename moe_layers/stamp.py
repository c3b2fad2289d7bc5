"""The version stamp in a layer's state dict: the format version and the layer's config.

It is JSON, padded with spaces, one byte per element of an int32 tensor. A plain tensor of fixed
size passes through every checkpoint format, and its small integers survive casts and averaging.
"""

import json
import warnings
from typing import Any

import torch
from torch import Tensor

from moe_layers.config import MoEConfig
from moe_layers.options import (
    ALLOW_VARIABLE,
    ConfigError,
    allowed_changes,
    flatten,
    options_of,
    unflatten,
)

FORMAT_VERSION = 1
# Tools that keep moving averages of weights leave keys with "version" in them alone.
KEY = "version_stamp"
_LENGTH = 2048
# What an option means where a stamp leaves it out. Stored checkpoints rely on these values, so none
# ever changes. A new option gets the value with which the layer behaves as it did without it.
FORMAT_1_DEFAULTS: dict[str, Any] = {
    "top_k": 2,
    "activation": "swiglu",
    "glu.clamp": None,
    "glu.offset": 0.0,
    "glu.sigmoid_slope": 1.0,
    "bias": False,
    "dropout": 0.0,
    "routing.score": "softmax",
    "routing.renormalize": None,
    "routing.renormalize_after_drop": False,
    "routing.scale": 1.0,
    "routing.weigh": "output",
    "routing.bias": False,
    "routing.cosine_dim": 256,
    "routing.groups": 1,
    "routing.top_groups": 1,
    "routing.group_rank_by": None,
    "routing.balancing_bias": False,
    "routing.balancing_rate": 0.001,
    "routing.balance_when_frozen": False,
    "routing.random_logits": False,
    "noise.jitter": 0.0,
    "noise.logits": 0.0,
    "noise.first_expert": "best",
    "noise.second_expert": "best",
    "noise.output_masking": 0.0,
    "losses.balance": 0.01,
    "losses.sequence": 0.0,
    "losses.global_batch": 0.0,
    "losses.counting": "all",
    "losses.load_importance": 0.0,
    "losses.z": 0.0,
    "capacity.factor": None,  # no capacity; the six below hold only where a factor is stated
    "capacity.eval_factor": None,
    "capacity.eval_fraction": 0.0,
    "capacity.minimum": 1,
    "capacity.rounding": "total",
    "capacity.overflow": "position",
    "capacity.drop": True,
    "shared.hidden_dim": 0,
    "shared.gate": "none",
    "latent.dim": 0,
    "latent.norm": "none",
    "latent.norm_eps": 1e-5,
    "latent.norm_zero_centered": False,
}

# Which experts and hidden units the tensors hold; None when they are whole.
Place = dict[str, list[int]] | None


def _settings(config: MoEConfig) -> dict[str, Any]:
    options = options_of(MoEConfig)
    values = flatten(config) | {"routing.renormalize": config.renormalizes}
    return {path: value for path, value in values.items() if options[path].rule.affects != "speed"}


def encode(config: MoEConfig, shard: Place = None) -> Tensor:
    """Make a layer's stamp.

    Args:
        config: the layer's. Options as in `FORMAT_1_DEFAULTS`, and those of speed, are left out.
        shard: the experts and hidden units that this rank holds; None for all.

    Returns:
        An int32 CPU tensor of shape [2048].
    """
    settings = _settings(config)
    defaults = _defaults(settings)
    stated = {
        path: value
        for path, value in settings.items()
        if path not in defaults or value != defaults[path]
    }
    return _encoded(stated, shard)


def is_stamp(key: str, value: Any) -> bool:
    """Recognise a stamp in a state dict.

    Args:
        key: the entry's key.
        value: its value.

    Returns:
        Whether it is an MoE layer's stamp.
    """
    return key.rpartition(".")[2] == KEY and getattr(value, "shape", None) == (_LENGTH,)


def without_shard(stamp: Tensor) -> Tensor:
    """Make the stamp that goes with a layer's gathered weights.

    Args:
        stamp: one rank's.

    Returns:
        A stamp with the same config.
    """
    return _encoded(decode(stamp, "an MoE layer")[0], None)


def _encoded(settings: dict[str, Any], shard: Place) -> Tensor:
    content = {"format": FORMAT_VERSION, "config": settings} | ({"shard": shard} if shard else {})
    text = json.dumps(content, separators=(",", ":"))
    return torch.tensor(list(text.ljust(_LENGTH).encode()), dtype=torch.int32, device="cpu")


def _defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """What an option that a stamp does not state had: it may be newer than the checkpoint."""
    absent = () if settings.get("capacity.factor") else ("capacity.",)
    return {
        path: None if path.startswith(absent) else value
        for path, value in FORMAT_1_DEFAULTS.items()
    }


def _content(stamp: Tensor, layer: str) -> tuple[int, dict[str, Any], Place]:
    try:
        content = json.loads(bytes(stamp.float().round().int().tolist()))
        return int(content["format"]), dict(content["config"]), content.get("shard")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(
            f"the {KEY} of {layer} is damaged. Scripts such as fairseq's average_checkpoints.py do "
            "that when the checkpoints' options differ: average them with `moe-layers average`. "
            "Or load another checkpoint, or delete that key to load the weights unchecked"
        ) from error


def version_of(stamp: Tensor) -> int:
    """Read a stamp's format version.

    Args:
        stamp: in any dtype.

    Returns:
        The version, even one that is newer than this release.
    """
    return _content(stamp, "an MoE layer")[0]


def decode(stamp: Tensor, layer: str) -> tuple[dict[str, Any], Place]:
    """Read a stamp.

    Args:
        stamp: in any dtype.
        layer: what errors call the layer.

    Returns:
        The options that it states, by path, and its shard.
    """
    version, settings, shard = _content(stamp, layer)
    refuse_newer(version, layer)
    return settings, shard


def refuse_newer(version: int, what: str) -> None:
    """Refuse a format that a later release wrote.

    Args:
        version: the saved format version.
        what: what the error calls the checkpoint.
    """
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"{what} was saved in format {version}, and this release reads formats up to "
            f"{FORMAT_VERSION}: upgrade moe-layers"
        )


def config_of(stamp: Tensor, layer: str = "the MoE layer") -> MoEConfig:
    """Rebuild a layer's config.

    Args:
        stamp: that of whole weights.
        layer: what errors call the layer.

    Returns:
        The config, with the options that only affect speed at their defaults.
    """
    settings, shard = decode(stamp, layer)
    if shard:
        raise ConfigError(f"{layer} holds only one rank's share ({shard}): use save_checkpoint")
    if unknown := settings.keys() - options_of(MoEConfig).keys():
        raise ConfigError(f"{layer} was saved with the option {min(unknown)}: upgrade moe-layers")
    return unflatten(MoEConfig, _defaults(settings) | settings)


def check(stamp: Tensor, config: MoEConfig, prefix: str = "", shard: Place = None) -> None:
    """Compare a saved stamp with the layer that loads it. A change in training only warns.

    Args:
        stamp: the saved one.
        config: the layer's.
        prefix: the layer's name in its model.
        shard: what this rank holds; None for all.

    Raises:
        ConfigError: the weights are another rank's, or were trained with an option that changes the
            output and that `MOE_LAYERS_ALLOW_CHANGES` does not name.
    """
    layer = f"the MoE layer {prefix}".strip()
    (saved, saved_shard), options = decode(stamp, layer), options_of(MoEConfig)
    if saved_shard not in (None, shard):
        raise ConfigError(
            f"cannot load {layer}: the checkpoint holds only one rank's share ({saved_shard}), and "
            f"this rank needs {shard or 'all of it'}. Each rank must save and load a "
            "file of its own"
        )
    allowed = allowed_changes()
    current, before_all = _settings(config), _defaults(saved) | saved
    refused, noted = {}, []
    for path in sorted({*saved, *current}):
        before = before_all.get(path)
        # A capacity that comes or goes is one change, which goes by the name of its factor.
        follows = path.startswith("capacity.") and path != "capacity.factor"
        one_has_none = not (config.capacity and saved.get("capacity.factor"))
        if before == current.get(path) or (follows and one_has_none):
            continue
        change = f"{path} is {current.get(path)!r} here and {before!r} in the checkpoint"
        if path in allowed or (path in options and options[path].rule.affects == "training"):
            noted.append(change)
        else:
            refused[path] = change
    if refused:
        raise ConfigError(
            f"cannot load {layer}: {'; '.join(refused.values())}. Use the checkpoint's values. "
            f"To change an option on purpose, set {ALLOW_VARIABLE}={','.join(refused)}"
        )
    if noted:
        warnings.warn(f"moe-layers: {'; '.join(noted)}", stacklevel=1)
