"""The layer's options that a user gives to a conversion, because the source does not hold them."""

from collections.abc import Mapping
from typing import Any

from moe_layers import presets
from moe_layers.checkpoint.lazy import LazyTensor
from moe_layers.checkpoint.weights import TensorPool, stamped
from moe_layers.config import MoEConfig
from moe_layers.experts.module import Experts
from moe_layers.options import ConfigError, options_of, suggest, unflatten
from moe_layers.parallel.groups import Groups

Options = Mapping[str, Any]  # by path


def parsed(options: Options) -> dict[str, Any]:
    """Check the options that a user gave.

    Args:
        options: by path, which may start with `moe.` as in a recipe. A value may be text, as from a
            command line.

    Returns:
        The typed values, by their paths in `MoEConfig`.
    """
    known, values = options_of(MoEConfig) | {"preset": presets.PRESET}, {}
    for key, value in options.items():
        if (path := key.removeprefix("moe.")) not in known:
            raise ConfigError(f"{key} is not an option of the layer: {suggest(path, known)}")
        option = known[path]
        values[path] = (
            option.parse(value, key) if isinstance(value, str) else option.check(value, key)
        )
    return values


def config_from(preset: str | None, facts: Options, options: Options) -> MoEConfig:
    """Build a layer's config, and refuse an option that contradicts the checkpoint.

    Args:
        preset: the defaults, unless `options` name another preset.
        facts: the options that the checkpoint shows, by path.
        options: the user's, by path.

    Returns:
        The config.
    """
    for path in facts.keys() & options.keys():
        if facts[path] != options[path]:
            raise ConfigError(
                f"{path}={options[path]!r} contradicts the checkpoint's {facts[path]!r}: drop it"
            )
    return unflatten(MoEConfig, presets.fill(options.get("preset", preset), {**options, **facts}))


def checked_layer(
    preset: str, prefix: str, found: dict[str, LazyTensor], facts: Options, options: Options | None
) -> dict[str, LazyTensor]:
    """Check a layer from another library against the user's options, and stamp it.

    Args:
        preset: that library's defaults.
        prefix: the start of the layer's keys.
        found: its tensors, under the keys of `MoE.state_dict()`.
        facts: the options that the checkpoint shows, by path, apart from the sizes.
        options: the user's. None, when only inspecting, leaves the layer unchecked and unstamped.

    Returns:
        The tensors and the stamp, under `prefix`.
    """
    tensors = {prefix + name: tensor for name, tensor in found.items()}
    if options is None:
        return tensors
    if missing := [f"{name}=..." for name in ("top_k", "activation") if name not in options]:
        raise ConfigError(
            f"the checkpoint does not say how its layers route: add {' and '.join(missing)}, "
            f"and any other option that differed from the {preset} preset"
        )
    count, width, hidden = found["experts.w_out"].shape
    sizes = {"model_dim": width, "hidden_dim": hidden, "num_experts": count}
    config = config_from(
        preset, {**facts, **sizes, "bias": "experts.in_proj.bias" in found}, options
    )
    pool = TensorPool(tensors, f"the checkpoint (as read with activation={config.activation})")
    for name, parameter in Experts(config, Groups(), device="meta").named_parameters():
        pool.take(f"{prefix}experts.{name}", parameter.shape)
    return tensors | stamped(prefix, config)
