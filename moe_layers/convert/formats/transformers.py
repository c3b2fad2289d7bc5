"""Mixtral and Qwen3-MoE as transformers saves them, to and from Megatron's GPT model."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moe_layers import stamp
from moe_layers.checkpoint.files import safetensors, torch_save
from moe_layers.checkpoint.files.damage import DamagedError, require_size
from moe_layers.checkpoint.lazy import LazyTensor, concatenated, stacked
from moe_layers.checkpoint.weights import TensorPool, Weights, refuse_features, stamped
from moe_layers.config import MoEConfig
from moe_layers.convert.formats import megatron
from moe_layers.convert.options import Options
from moe_layers.convert.protocol import Format
from moe_layers.options import ConfigError, flatten, options_of


class _Family(NamedTuple):
    architecture: str
    preset: str
    block: str
    matrices: tuple[str, str, str]  # gate, up, down
    experts: str  # these two are keys of its config
    width: str


_DENSE = ("gate_proj", "up_proj", "down_proj")
_FAMILIES = {
    "mixtral": _Family(
        "MixtralForCausalLM", "mixtral", "block_sparse_moe", ("w1", "w3", "w2"),
        "num_local_experts", "intermediate_size",
    ),
    "qwen3_moe": _Family(
        "Qwen3MoeForCausalLM", "qwen3", "mlp", _DENSE, "num_experts", "moe_intermediate_size"
    ),
}  # fmt: skip
# transformers' name -> Megatron's
_SIZES = {
    "num_hidden_layers": "num_layers",
    "hidden_size": "hidden_size",
    "intermediate_size": "ffn_hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_query_groups",
    "head_dim": "kv_channels",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
    "rms_norm_eps": "layernorm_epsilon",
}
_KEPT = ("bos_token_id", "eos_token_id", "pad_token_id", "router_aux_loss_coef")
_LLAMA_LIKE = {
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "swiglu": True,
    "add_bias_linear": False,
}
_ONLY_IN_MEGATRON = """
    add_qkv_bias rotary_interleaved use_rope_scaling rotary_seq_len_interpolation_factor
    window_size softmax_scale qk_l2_norm no_rope_freq multi_latent_attention attention_output_gate
    apply_residual_connection_post_layernorm layernorm_zero_centered_gamma glu_linear_offset
    activation_func_clamp_value moe_router_group_topk moe_expert_capacity_factor
    moe_apply_probs_on_input moe_router_enable_expert_bias moe_shared_expert_intermediate_size
    """
_FC1, _FC2 = (megatron.EXPERT_KEYS[f"experts.{name}"] for name in ("w_in", "w_out"))


def _json(path: Path) -> dict[str, Any]:
    require_size(path, 1)
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (TypeError, ValueError) as error:
        raise DamagedError(f"{path} is not valid JSON ({error})") from None


def _tensors_in(folder: Path) -> dict[str, Any]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        if not (folder / name).exists() and not index.exists():
            continue
        tensors: dict[str, Any] = {}
        for part in sorted(set(_json(index)["weight_map"].values())) if index.exists() else [name]:
            file = folder / Path(part).name
            tensors |= torch_save.read(file) if ".bin" in name else safetensors.read(file)[0]
        return tensors
    raise DamagedError(f"{folder / 'model.safetensors'} is missing")


def _settings(config: dict[str, Any]) -> tuple[dict[str, Any], MoEConfig]:
    kind = config.get("model_type")
    if kind not in _FAMILIES:
        raise ConfigError(f"model_type={kind!r} cannot be converted: use {' or '.join(_FAMILIES)}")
    family, qwen = _FAMILIES[kind], kind == "qwen3_moe"
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    window = config.get("sliding_window") if not qwen or config.get("use_sliding_window") else None
    features = config | {"rope_type": rope.get("rope_type", rope.get("type"))}
    features["sliding_window"] = window if (window or 0) < config["max_position_embeddings"] else 0
    plain = dict.fromkeys(["sliding_window", "attention_bias", "quantization_config"])
    refuse_features(
        features, plain | {"hidden_act": "silu", "rope_type": "default"}, "the Megatron model"
    )
    heads = config["num_attention_heads"]
    implied = {"head_dim": config["hidden_size"] // heads, "num_key_value_heads": heads}
    sizes = config | {name: config.get(name) or value for name, value in implied.items()}
    moe = MoEConfig.from_preset(
        family.preset, config["hidden_size"], config[family.width],
        config.get(family.experts) or config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
        routing={"renormalize": bool(config.get("norm_topk_prob")) if qwen else True},
    )  # fmt: skip
    step, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    layers = range(config["num_hidden_layers"])
    base = rope.get("rope_theta") or config["rope_theta"]
    settings = {ours: sizes[theirs] for theirs, ours in _SIZES.items()} | _LLAMA_LIKE
    return settings | {
        **megatron.moe_settings(moe, [int((i + 1) % step == 0 and i not in dense) for i in layers]),
        "rotary_base": int(base) if base == int(base) else base,
        "qk_layernorm": qwen,
        "untie_embeddings_and_output_weights": not config.get("tie_word_embeddings", False),
        "transformers": {name: config[name] for name in _KEPT if name in config},
    }, moe


def _is_moe(settings: dict[str, Any], layer: int) -> bool:
    every = settings["moe_layer_freq"]
    return bool(every[layer]) if isinstance(every, list) else layer % every == 0


def _renamed(settings: dict[str, Any]) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """The tensors that differ in name alone: transformers' key, Megatron's, and the shape."""
    width, head = settings["hidden_size"], settings["kv_channels"]
    table = (settings["vocab_size"], width)
    yield "model.embed_tokens.weight", "embedding.word_embeddings.weight", table
    if settings["untie_embeddings_and_output_weights"]:
        yield "lm_head.weight", "output_layer.weight", table
    yield "model.norm.weight", "decoder.final_layernorm.weight", (width,)
    of_layer = [
        ("input_layernorm.", "self_attention.linear_qkv.layer_norm_", (width,)),
        ("post_attention_layernorm.", megatron.NORM, (width,)),
        (
            "self_attn.o_proj.",
            "self_attention.linear_proj.",
            (width, head * settings["num_attention_heads"]),
        ),
    ]
    for kind in "qk" if settings["qk_layernorm"] else "":
        of_layer.append((f"self_attn.{kind}_norm.", f"self_attention.{kind}_layernorm.", (head,)))
    for layer in range(settings["num_layers"]):
        for theirs, ours, shape in of_layer:
            yield (
                f"model.layers.{layer}.{theirs}weight",
                f"{megatron.LAYERS}{layer}.{ours}weight",
                shape,
            )


def _rows_per_group(settings: dict[str, Any]) -> dict[str, int]:
    """Megatron keeps each group's queries, key and value together in one matrix."""
    head = settings["kv_channels"]
    queries = head * settings["num_attention_heads"] // settings["num_query_groups"]
    return {"q": queries, "k": head, "v": head}


def _take_mlp(
    pool: TensorPool, prefix: str, names: tuple[str, ...], width: int, hidden: int
) -> tuple[LazyTensor, LazyTensor]:
    gate, up = (pool.take(f"{prefix}{name}.weight", (hidden, width)) for name in names[:2])
    return concatenated([gate, up]), pool.take(f"{prefix}{names[2]}.weight", (width, hidden))


def _take_moe(
    pool: TensorPool, layer: str, family: _Family, moe: MoEConfig
) -> dict[str, LazyTensor]:
    count, width, hidden = moe.num_experts, moe.model_dim, moe.hidden_dim
    if f"{layer}mlp.experts.gate_up_proj" in pool:  # as transformers 5 holds them in memory
        block = f"{layer}mlp."
        w_in = pool.take(f"{block}experts.gate_up_proj", (count, 2 * hidden, width))
        w_out = pool.take(f"{block}experts.down_proj", (count, width, hidden))
    else:
        block = f"{layer}{family.block}."
        experts = [
            _take_mlp(pool, f"{block}experts.{expert}.", family.matrices, width, hidden)
            for expert in range(count)
        ]
        w_in, w_out = map(stacked, zip(*experts, strict=True))
    router = pool.take(f"{block}gate.weight", (count, width))
    return {"router.weight": router, _FC1: w_in, _FC2: w_out} | stamped("", moe)


def _read(folder: Path) -> Weights:
    config = _json(folder / "config.json")
    try:
        settings, moe = _settings(config)
    except KeyError as error:
        raise ConfigError(f"{folder / 'config.json'} lacks {error}: add it") from None
    pool, width = TensorPool(_tensors_in(folder), folder), settings["hidden_size"]
    tensors = {ours: pool.take(theirs, shape) for theirs, ours, shape in _renamed(settings)}
    groups, rows = settings["num_query_groups"], _rows_per_group(settings)
    for layer in range(settings["num_layers"]):
        theirs, ours = f"model.layers.{layer}.", f"{megatron.LAYERS}{layer}."
        parts = [
            (pool.take(f"{theirs}self_attn.{kind}_proj.weight", (groups * size, width)), size)
            for kind, size in rows.items()
        ]
        tensors[f"{ours}self_attention.linear_qkv.weight"] = concatenated(
            [part.rows(n * size, (n + 1) * size) for n in range(groups) for part, size in parts]
        )
        if _is_moe(settings, layer):
            mlp = _take_moe(pool, theirs, _FAMILIES[config["model_type"]], moe)
        else:
            dense = _take_mlp(pool, f"{theirs}mlp.", _DENSE, width, settings["ffn_hidden_size"])
            mlp = dict(zip(("linear_fc1.weight", "linear_fc2.weight"), dense, strict=True))
        tensors |= {f"{ours}mlp.{key}": tensor for key, tensor in mlp.items()}
    pool.finish()
    return Weights(megatron.HOST, tensors, settings, format=f"transformers {config['model_type']}")


def _complete(weights: Weights) -> dict[str, Any]:
    """The settings with their defaults, and the routing that the stamps give."""
    given = weights.required_settings()
    heads, width = given["num_attention_heads"], given["hidden_size"]
    settings = megatron.ARCHITECTURE | {
        "num_query_groups": heads,
        "kv_channels": width // heads,
        "ffn_hidden_size": 4 * width,
        "max_position_embeddings": given.get("seq_length"),
        **given,
    }
    plain = _LLAMA_LIKE | dict.fromkeys(_ONLY_IN_MEGATRON.split())
    plain |= {"rotary_percent": 1.0, "softmax_type": "vanilla"}
    plain |= {"moe_router_score_function": "softmax", "moe_router_topk_scaling_factor": 1.0}
    refuse_features(settings, plain, "transformers' model")
    if "sinkhorn" in str(settings.get("moe_router_load_balancing_type")):
        raise ConfigError("moe_router_load_balancing_type='sinkhorn' cannot be converted")
    if not settings["num_moe_experts"]:
        raise ConfigError("the model has no experts: only Mixtral and Qwen3-MoE can be written")
    settings["moe_ffn_hidden_size"] = settings["moe_ffn_hidden_size"] or settings["ffn_hidden_size"]
    defaults = flatten(MoEConfig(1, 1, 1, 1))
    fixed = {
        path: defaults[path]
        for path, option in options_of(MoEConfig).items()
        if option.rule.affects == "model" and path not in megatron.MEGATRONS_OWN
    }
    for config in weights.layers.values():
        refuse_features(flatten(config), fixed, "transformers' model")
        settings |= megatron.moe_settings(config, []) | {
            "moe_layer_freq": settings["moe_layer_freq"]
        }
    return settings


def _config(settings: dict[str, Any], kind: str, dtype: torch.dtype) -> dict[str, Any]:
    family, layers = _FAMILIES[kind], range(settings["num_layers"])
    config = {theirs: settings[ours] for theirs, ours in _SIZES.items()} | {
        "architectures": [family.architecture],
        "model_type": kind,
        "dtype": str(dtype).removeprefix("torch."),
        "hidden_act": "silu",
        "rope_theta": float(settings["rotary_base"]),
        "sliding_window": None,
        "tie_word_embeddings": not settings["untie_embeddings_and_output_weights"],
        "num_experts_per_tok": settings["moe_router_topk"],
        family.experts: settings["num_moe_experts"],
        family.width: settings["moe_ffn_hidden_size"],
        **settings.get("transformers", {}),
    }
    dense = [layer for layer in layers if not _is_moe(settings, layer)]
    if kind == "qwen3_moe":
        renormalizes = not settings["moe_router_pre_softmax"]
        return config | {"norm_topk_prob": renormalizes, "mlp_only_layers": dense}
    lacking = {"moe_router_pre_softmax": False, "moe_layer_freq": 1}
    used = settings if dense else settings | {"moe_layer_freq": 1}
    refuse_features(used, lacking, "Mixtral (Qwen3-MoE needs qk_layernorm)")
    return config


def _split_mlp(
    prefix: str, names: tuple[str, ...], w_in: LazyTensor, w_out: LazyTensor
) -> dict[str, LazyTensor]:
    hidden = w_out.shape[1]
    parts = (w_in.rows(0, hidden), w_in.rows(hidden, 2 * hidden), w_out)
    return {f"{prefix}{name}.weight": part for name, part in zip(names, parts, strict=True)}


def _write(weights: Weights, folder: Path) -> None:
    settings = _complete(weights)
    kind = "qwen3_moe" if settings["qk_layernorm"] else "mixtral"
    family, width = _FAMILIES[kind], settings["hidden_size"]
    unstamped = {k: v for k, v in weights.tensors.items() if not k.endswith(stamp.KEY)}
    if any("layout_of_layer" in key for key in unstamped):
        raise ConfigError("--sparse-attention cannot be converted: transformers' model has none")
    pool, tensors = TensorPool(unstamped, "the checkpoint"), {}
    for theirs, ours, shape in _renamed(settings):
        # Megatron pads the vocabulary.
        padded = ours.startswith(("embedding.", "output_layer."))
        rows = max(pool.shape(ours)[0], shape[0]) if padded else shape[0]
        tensors[theirs] = pool.take(ours, (rows, *shape[1:])).rows(0, shape[0])
    config = _config(settings, kind, tensors["model.norm.weight"].dtype)
    groups, sizes = settings["num_query_groups"], _rows_per_group(settings)
    count, hidden = settings["num_moe_experts"], settings["moe_ffn_hidden_size"]
    for layer in range(settings["num_layers"]):
        theirs, ours = f"model.layers.{layer}.", f"{megatron.LAYERS}{layer}."
        start, step = 0, sum(sizes.values())
        qkv = pool.take(f"{ours}self_attention.linear_qkv.weight", (groups * step, width))
        for name, size in sizes.items():
            tensors[f"{theirs}self_attn.{name}_proj.weight"] = concatenated(
                [qkv.rows(at, at + size) for at in range(start, groups * step, step)]
            )
            start += size
        if not _is_moe(settings, layer):
            dense = settings["ffn_hidden_size"]
            w_in = pool.take(f"{ours}mlp.linear_fc1.weight", (2 * dense, width))
            w_out = pool.take(f"{ours}mlp.linear_fc2.weight", (width, dense))
            tensors |= _split_mlp(f"{theirs}mlp.", _DENSE, w_in, w_out)
            continue
        block = f"{theirs}{family.block}."
        tensors[f"{block}gate.weight"] = pool.take(f"{ours}mlp.router.weight", (count, width))
        w_in = pool.take(f"{ours}mlp.{_FC1}", (count, 2 * hidden, width))
        w_out = pool.take(f"{ours}mlp.{_FC2}", (count, width, hidden))
        for at in range(count):
            tensors |= _split_mlp(
                f"{block}experts.{at}.", family.matrices, w_in.at(at), w_out.at(at)
            )
    pool.finish()
    folder.mkdir()
    safetensors.write(folder / "model.safetensors", tensors, {})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


class TransformersFormat(Format):
    """A folder of `save_pretrained`. It is read as a Megatron model, and written from one."""

    name = "transformers"
    host = megatron.HOST
    folder_entries = ("config.json", "model.safetensors")

    def locate(self, path: Path) -> Path | None:
        return path if (path / "config.json").exists() else None

    def read(self, path: Path, options: Options | None = None) -> Weights:
        return _read(path)

    def write(self, weights: Weights, path: Path) -> None:
        _write(weights, path)
