"""transformers' scaled RoPE as Megatron's settings, and back."""

from typing import Any

from moe_layers.checkpoint.weights import refuse_features
from moe_layers.options import ConfigError

# Megatron lets only the factor be chosen.
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# transformers' name -> that of Megatron's latent attention. Its other attention puts `yarn_` first.
_YARN = {
    "factor": "rotary_scaling_factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
}
_UNSCALED_LATENT = {
    "rope_type": "rope", "rotary_scaling_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0,
}  # fmt: skip


def to_megatron(rope: dict[str, Any], length: int, latent: bool) -> dict[str, Any]:
    """Translate a scaling, or refuse one that Megatron lacks.

    Args:
        rope: a config's `rope_parameters` or `rope_scaling`.
        length: its `max_position_embeddings`.
        latent: whether the model has latent attention.

    Returns:
        Megatron's settings.
    """
    kind = rope.get("rope_type", rope.get("type")) or "default"
    known = ("default", "yarn", *(() if latent else ("linear", "llama3")))
    if kind not in known:
        raise ConfigError(
            f"rope_type={kind!r} cannot be converted: the Megatron model has {', '.join(known)}"
        )
    if kind == "default":
        return dict(_UNSCALED_LATENT) if latent else {}
    if not rope.get("factor"):
        raise ConfigError(f"rope_type={kind!r} has no factor: add it to config.json")
    rope = {"original_max_position_embeddings": length} | rope
    if kind == "linear":
        factor = rope["factor"]
        whole = int(factor) if factor == int(factor) else factor  # the stock flag takes no 2.0
        return {"rotary_seq_len_interpolation_factor": whole}
    if kind == "llama3":
        refuse_features(rope, _LLAMA3, "Megatron's llama3 scaling")
        return {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    return _yarn(rope, latent)


def _yarn(rope: dict[str, Any], latent: bool) -> dict[str, Any]:
    refuse_features(rope, {"attention_factor": None, "truncate": True}, "Megatron's YaRN")
    values = {"beta_fast": 32, "beta_slow": 1} | {key: one for key, one in rope.items() if one}
    settings = {ours: values[theirs] for theirs, ours in _YARN.items()}
    scales = {key: values.get(key) for key in ("mscale", "mscale_all_dim")}
    if not (latent and scales["mscale"]):
        refuse_features(scales, {"mscale_all_dim": None}, "Megatron's YaRN for this model")
    if not latent:
        prefixed = {f"yarn_{name}": value for name, value in settings.items()}
        return prefixed | {"position_embedding_type": "yarn"}
    # transformers heeds the one only beside the other.
    heeded = scales if scales["mscale_all_dim"] else {}
    return _UNSCALED_LATENT | settings | heeded | {"rope_type": "yarn"}


def from_megatron(settings: dict[str, Any]) -> dict[str, Any] | None:
    """Describe a model's scaling, or refuse one that transformers lacks.

    Args:
        settings: Megatron's, with their defaults.

    Returns:
        A config's `rope_scaling`.
    """
    linear, found = settings["rotary_seq_len_interpolation_factor"], []
    if settings["use_rope_scaling"]:
        found.append({"rope_type": "llama3", "factor": settings["rope_scaling_factor"]} | _LLAMA3)
    if linear:
        found.append({"rope_type": "linear", "factor": float(linear)})
    if settings["position_embedding_type"] == "yarn":
        found.append(_described_yarn(settings, "yarn_"))
    if settings["multi_latent_attention"] and (settings["rotary_scaling_factor"] or 1) > 1:
        scales = {key: float(settings[key] or 0) for key in ("mscale", "mscale_all_dim")}
        if settings["rope_type"] != "yarn":
            refuse_features(scales, {"mscale_all_dim": None}, "unscaled RoPE in transformers")
        elif all(scales.values()):
            found.append(_described_yarn(settings, "") | scales)
        else:
            refuse_features(scales, {"mscale": 1.0}, "transformers' YaRN for this model")
            found.append(_described_yarn(settings, ""))
    if found[1:]:
        kinds = " and ".join(str(one["rope_type"]) for one in found)
        raise ConfigError(f"RoPE scaled as {kinds} cannot be converted: transformers takes one")
    return found[0] if found else None


def _described_yarn(settings: dict[str, Any], prefix: str) -> dict[str, Any]:
    values = {theirs: settings[prefix + ours] for theirs, ours in _YARN.items()}
    floats = {key: float(values[key]) for key in ("factor", "beta_fast", "beta_slow")}
    return {"rope_type": "yarn"} | values | floats
