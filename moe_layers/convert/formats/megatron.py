"""Megatron's distributed checkpoints of a GPT model. `Weights` has a key for each layer."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from moe_layers.checkpoint.files import distcp, raw, torch_save
from moe_layers.checkpoint.files.pickles import plain
from moe_layers.checkpoint.files.raw import DamagedError
from moe_layers.checkpoint.lazy import Lazy, stacked
from moe_layers.checkpoint.weights import Weights, with_version
from moe_layers.config import MoEConfig
from moe_layers.options import ConfigError, as_text, flatten

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"  # weights alone, from which training starts at step 0
LAYERS = "decoder.layers."
# Our layer's parameters under the keys of Megatron's own. The shared expert has no leading 1 there.
EXPERT_KEYS = {
    "experts.w_in": "experts.experts.linear_fc1.weight",
    "experts.w_out": "experts.experts.linear_fc2.weight",
    "experts.in_proj.bias": "experts.experts.linear_fc1.bias",
    "experts.out_proj.bias": "experts.experts.linear_fc2.bias",
}
SHARED_KEYS = {
    name.replace("experts.", "shared.expert."): key.replace("experts.experts.", "shared_experts.")
    for name, key in EXPERT_KEYS.items()
}
OTHER_KEYS = {
    "router.balancing.bias": "router.expert_bias",
    "shared.gate.weight": "shared_experts.gate_weight",
}
# The norm before an MoE layer has the first name without Transformer Engine, and the second with.
NORM, _NORM_WITH_TE = "mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."
# The stock script's arguments whose names differ from those of `TransformerConfig`.
_STOCK_NAMES = {
    "num_experts": "num_moe_experts",
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
}
_LAYOUT = {
    "ranks": "world_size",
    "expert": "expert_model_parallel_size",
    "tensor": "tensor_model_parallel_size",
    "expert-tensor": "expert_tensor_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
}
# The options that only Megatron's own flags give.
MEGATRONS_OWN = (
    "model_dim", "hidden_dim", "num_experts", "top_k",
    "routing.renormalize", "losses.balance", "losses.z",
)  # fmt: skip
# What says which function a model computes, with its default in both pretrain scripts.
ARCHITECTURE = {
    "num_layers": None, "hidden_size": None, "ffn_hidden_size": None, "num_attention_heads": None,
    "num_query_groups": None, "kv_channels": None, "vocab_size": None,
    "max_position_embeddings": None, "position_embedding_type": "learned_absolute",
    "rotary_base": 10000, "rotary_percent": 1.0, "normalization": "LayerNorm",
    "layernorm_epsilon": 1e-5, "qk_layernorm": False, "swiglu": False, "squared_relu": False,
    "add_bias_linear": True, "add_qkv_bias": False, "untie_embeddings_and_output_weights": False,
    "num_moe_experts": None, "moe_ffn_hidden_size": None, "moe_router_topk": 2,
    "moe_router_pre_softmax": False, "moe_layer_freq": 1,
    "rotary_interleaved": False, "softmax_scale": None, "softmax_type": "vanilla",
    "window_size": None, "qk_l2_norm": False, "layernorm_zero_centered_gamma": False,
    "apply_residual_connection_post_layernorm": False, "use_rope_scaling": False,
    "rotary_seq_len_interpolation_factor": None, "no_rope_freq": None, "glu_linear_offset": 0.0,
    "activation_func_clamp_value": None, "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None, "moe_router_num_groups": None,
    "moe_router_group_topk": None, "moe_router_enable_expert_bias": False,
    "moe_expert_capacity_factor": None, "moe_token_drop_policy": "probs",
    "moe_apply_probs_on_input": False, "moe_shared_expert_intermediate_size": None,
    "moe_shared_expert_gate": False,
}  # fmt: skip


def folder_of(root: Path, step: int) -> Path:
    return root / f"iter_{step:07d}"


def latest_in(root: Path) -> Path | None:
    if not (root / TRACKER).is_file():  # Megatron writes metadata.json last
        return max((file.parent for file in root.glob("iter_*/metadata.json")), default=None)
    text = (root / TRACKER).read_text(errors="replace").strip()
    if not text.isdecimal() and text != RELEASE:
        raise DamagedError(f"{root / TRACKER} holds {text[:20]!r}: write the step to resume from")
    return root / RELEASE if text == RELEASE else folder_of(root, int(text))


def common_state(folder: Path, contents: distcp.Contents) -> dict[str, Any]:
    """What is not sharded: in a file of its own up to Megatron 0.19, and among the shards since."""
    raw.require_size(folder / "metadata.json", 1)
    if archive := contents.objects.get("common_state/shard_0_1"):
        common: dict[str, Any] = torch_save.read(archive)[0]
    else:
        common = torch_save.read(folder / "common.pt")
    return common


def settings_in(common: dict[str, Any]) -> dict[str, Any]:
    """Our script's, or the stock script's arguments under the same names."""
    if "args" not in common:
        return dict(plain(common.get("settings", {})))
    args = plain(common["args"])
    settings = {_STOCK_NAMES.get(name, name): value for name, value in args.items()}
    settings["vocab_size"] = args.get("padded_vocab_size")
    if args.get("group_query_attention") is False:
        settings["num_query_groups"] = None
    return {name: value for name, value in settings.items() if value is not None}


def read(folder: Path) -> Weights:
    contents = distcp.read(folder)
    common, tensors, optimizer_bytes = common_state(folder, contents), {}, 0
    for key, tensor in contents.tensors.items():
        inner = key.removeprefix(LAYERS)
        if re.match(r"(chained_\d+\.)?optimizer\.", key):
            optimizer_bytes += tensor.nbytes
        elif inner == key or inner[0].isdecimal() or "layout_" in inner:
            tensors[key] = tensor
        else:
            tensors |= {f"{LAYERS}{at}.{inner}": tensor.at(at) for at in range(tensor.shape[0])}
    settings = settings_in(common)

    def verify() -> None:
        for archive in contents.archives:
            torch_save.verify(archive)

    return Weights(
        "megatron",
        {key.replace(_NORM_WITH_TE, NORM): tensor for key, tensor in tensors.items()},
        settings,
        common.get("iteration"),
        with_version("Megatron torch_dist", tensors),
        {name: settings[field] for name, field in _LAYOUT.items() if field in settings},
        optimizer_bytes,
        verify,
    )


def moe_tensors(prefix: str, ours: dict[str, Lazy]) -> dict[str, Lazy]:
    """A layer's state under Megatron's keys."""
    names = EXPERT_KEYS | SHARED_KEYS | OTHER_KEYS
    return {
        prefix + names.get(name, name): tensor.at(0) if name in SHARED_KEYS else tensor
        for name, tensor in ours.items()
    }


def moe_settings(config: MoEConfig, pattern: list[int]) -> dict[str, Any]:
    return {
        "num_moe_experts": config.num_experts,
        "moe_ffn_hidden_size": config.hidden_dim,
        "moe_router_topk": config.top_k,
        "moe_router_pre_softmax": not config.renormalizes,
        "moe_layer_freq": 1 if all(pattern) else pattern,
    }


def write(weights: Weights, root: Path) -> None:
    settings, tensors = weights.settings, dict(weights.tensors)
    for key in [key for key in tensors if key.endswith("mlp.router.weight")]:
        layer = key.removesuffix("mlp.router.weight")
        for kind in ("weight", "bias"):
            if layer + NORM + kind in tensors:
                tensors[layer + _NORM_WITH_TE + kind] = tensors[layer + NORM + kind]
    counts = {t.shape[0] for key, t in tensors.items() if key.endswith("router.weight")}
    stacks = settings.get("moe_layer_freq", 1) == 1 and len(counts) <= 1
    if stacks:
        tensors = _stacked_by_layer(tensors)
    cuts = {
        key: (stacks and _is_of_every_layer(key)) + ("experts.experts." in key) for key in tensors
    }
    (folder := root / RELEASE).mkdir(parents=True)
    distcp.write(
        folder,
        {key: (tensor, cuts[key]) for key, tensor in tensors.items()},
        {name: [None] for key in tensors for name in _extra_states(key, tensors[key], cuts[key])},
    )
    # Without a version of 3, Megatron would reorder the attention's heads.
    common = {"checkpoint_version": 3.0, "iteration": 0, "settings": settings}
    torch.save(
        common | {"content_metadata": {"singleton_local_shards": False}}, folder / "common.pt"
    )
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    versions = {f"{name}_version": 1 for name in backends}
    (folder / "metadata.json").write_text(json.dumps(backends | versions))
    (root / TRACKER).write_text(RELEASE)


def _is_of_every_layer(key: str) -> bool:
    return key.startswith(LAYERS) and "layout_" not in key


def _stacked_by_layer(tensors: dict[str, Lazy]) -> dict[str, Lazy]:
    result, layers = {}, defaultdict[str, dict[int, Lazy]](dict)
    for key, tensor in tensors.items():
        if _is_of_every_layer(key):
            index, _, inner = key.removeprefix(LAYERS).partition(".")
            layers[inner][int(index)] = tensor
        else:
            result[key] = tensor
    depth = max(map(len, layers.values()), default=0)
    for inner, parts in layers.items():
        if missing := set(range(depth)) - parts.keys():
            raise ConfigError(f"the tensor {LAYERS}{min(missing)}.{inner} is missing")
        result[LAYERS + inner] = stacked([parts[index] for index in range(depth)])
    return result


def _extra_states(key: str, tensor: Lazy, cut: int) -> Iterator[str]:
    """Each linear layer asks for one, though only fp8 puts anything in it."""
    if linear := re.fullmatch(r"(.*(?:\.linear_\w+|output_layer))\.weight", key):
        shape = tensor.shape[:cut] or (1,)
        for corner in torch.ones(shape).nonzero().tolist():
            place = "_".join(".".join(map(str, numbers)) for numbers in (corner, shape))
            yield f"{linear[1]}._extra_state/shard_{place}"


def activation_of(settings: dict[str, Any]) -> str:
    if settings.get("quick_geglu"):
        raise ConfigError("quick_geglu has no fused kernel, so the experts cannot have it")
    return next((name for name in ("swiglu", "squared_relu") if settings.get(name)), "gelu")


def flags(weights: Weights) -> list[str]:
    """What either pretrain script needs to build this model."""
    if not weights.settings:
        return []
    stock = {field: name for name, field in _STOCK_NAMES.items()}
    words = ["--spec", "moe_megatron", "layer_spec"] if weights.layers else []
    for field, default in ARCHITECTURE.items():
        if (value := weights.settings.get(field, default)) == default:
            continue
        flag = "--" + stock.get(field, field).replace("_", "-")
        if field == "num_query_groups":
            words.append("--group-query-attention")
        if isinstance(value, bool):
            words.append(flag if value else "--disable-bias-linear")
        else:
            words += [flag, str(value).replace(" ", "")]
    if "sinkhorn" in str(weights.settings.get("moe_router_load_balancing_type")):
        words += ["--moe-router-load-balancing-type", "sinkhorn"]
    for config in list(weights.layers.values())[:1]:
        biased = weights.settings.get("add_bias_linear", True)
        implied = flatten(MoEConfig(1, 1, 1, 1, activation=activation_of(weights.settings)))
        implied |= {"bias": biased, "routing.bias": biased}
        for path, value in flatten(config).items():
            if path not in MEGATRONS_OWN and value != implied[path]:
                words += ["--moe-" + re.sub("[._]", "-", path), as_text(value)]
    return words
