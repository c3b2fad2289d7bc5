"""Megatron's distributed checkpoints of a GPT model. `Weights` has a key for each layer."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from moe_layers.checkpoint.files import checksums, distcp, torch_save
from moe_layers.checkpoint.files.damage import DamagedError, require_size
from moe_layers.checkpoint.files.pickles import as_json
from moe_layers.checkpoint.lazy import LazyTensor, stacked
from moe_layers.checkpoint.weights import Weights, refuse_features, with_version
from moe_layers.config import ACTIVATIONS, MoEConfig
from moe_layers.convert.options import Options
from moe_layers.convert.protocol import Format, Upcycling
from moe_layers.options import ConfigError

HOST = "megatron"
TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"  # weights alone, from which training starts at step 0
LAYERS = "decoder.layers."
EMBEDDING = "embedding.word_embeddings.weight"
# The settings in which a model from transformers keeps its config and its tokenizer's files.
SOURCE_CONFIG, SOURCE_FILES = "transformers", "transformers_files"
# The setting in which our script records the flags of a sparse attention.
ATTENTION_FLAGS = "sparse_attention_flags"
# Ends the key of an attention layout, its stamp or an indexer's weight. Its groups: layer, rest.
LAYOUT = re.compile(r"layout_of_layer_(\d+)(.*)")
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
} | {
    f"latent.{ours}.{kind}": f"{theirs}.{kind}"
    for ours, theirs in {
        "down": "fc1_latent_proj",
        "norm": "fc2_norm",
        "up": "fc2_latent_proj",
    }.items()
    for kind in ("weight", "bias")
}
# The norm before an MoE layer has the first name without Transformer Engine, and the second with.
NORM, _NORM_WITH_TE = "mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."
# So have the norms of latent attention.
_LATENT_NORMS = {
    f".{name}_layernorm.": f".linear_{name}_up_proj.layer_norm_" for name in ("q", "kv")
}
# The stock script's arguments whose names differ from those of `TransformerConfig`.
STOCK_NAMES = {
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
    "moe_shared_expert_gate": False, "quick_geglu": False,
    "moe_router_force_load_balancing": False, "moe_router_force_biased": None,
    "moe_latent_size": None, "moe_use_norm_before_up_proj": False,
    "multi_latent_attention": False, "mtp_num_layers": None,
    "window_attn_skip_freq": None, "rope_scaling_factor": 8.0, "qk_layernorm_across_heads": False,
}  # fmt: skip
# With latent attention these count too. The two scripts' defaults differ, so both record them all.
LATENT = (
    "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rope_type",
    "rotary_scaling_factor", "mscale", "mscale_all_dim",
)  # fmt: skip
# And these with YaRN: in latent attention, and in the other.
_LATENT_YARN = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
YARN = {"yarn_rotary_scaling_factor": 1.0} | {f"yarn_{k}": v for k, v in _LATENT_YARN.items()}
# What else decides its loss in training.
TRAINING = {
    "hidden_dropout": 0.1, "attention_dropout": 0.1, "moe_router_load_balancing_type": "aux_loss",
    "moe_aux_loss_coeff": 0.0, "moe_z_loss_coeff": None, "moe_input_jitter_eps": None,
    "moe_router_bias_update_rate": 0.001, "calculate_per_token_loss": False,
    "mtp_loss_scaling_factor": 0.1,
}  # fmt: skip
QUICK_GELU_SLOPE = 1.702
# The fields that shape a gated activation, and their options.
GLU_FIELDS = {"activation_func_clamp_value": "glu.clamp", "glu_linear_offset": "glu.offset"}
# The tensors' shapes and keys show these.
SHOWN_BY_TENSORS = (
    "hidden_size", "ffn_hidden_size", "num_query_groups", "kv_channels", "vocab_size",
    "max_position_embeddings", "num_moe_experts", "moe_ffn_hidden_size", "moe_layer_freq",
)  # fmt: skip


def architecture_fields(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`ARCHITECTURE`, and the fields of latent attention or YaRN if these `settings` have it."""
    if settings.get("multi_latent_attention"):
        return ARCHITECTURE | dict.fromkeys(LATENT) | _LATENT_YARN
    return ARCHITECTURE | (YARN if settings.get("position_embedding_type") == "yarn" else {})


def refuse_unknown_yarn(settings: Mapping[str, Any]) -> None:
    """Refuse YaRN that these `settings` do not describe by `YARN`: its defaults would be wrong."""
    if settings.get("position_embedding_type") == "yarn" and YARN.keys() - settings.keys():
        raise ConfigError(
            "position_embedding_type='yarn' is known only as our script records it: load the "
            "checkpoint in `python -m moe_megatron.pretrain` with the --yarn-* flags, name those "
            "fields in MOE_LAYERS_ALLOW_CHANGES, and save it"
        )


def layout_key(layer: int, rest: str, stacks: bool) -> str:
    """Name a tensor of a sparse attention.

    Args:
        layer: an index from 0.
        rest: what `LAYOUT` finds after it.
        stacks: whether all layers are alike, so that Megatron stacks their other tensors.

    Returns:
        Its key.
    """
    place = LAYERS if stacks else f"{LAYERS}{layer}."
    return f"{place}self_attention.core_attention.layout_of_layer_{layer}{rest}"


def folder_of(root: Path, step: int) -> Path:
    """Name a checkpoint as Megatron does.

    Args:
        root: the run's `--save` folder.
        step: the iteration.

    Returns:
        `root/iter_NNNNNNN`.
    """
    return root / f"iter_{step:07d}"


def latest_in(root: Path) -> Path | None:
    """Find the checkpoint that a run resumes from.

    Args:
        root: the run's `--save` folder; it need not exist.

    Returns:
        The one that the tracker file names, or without that file the newest finished one, or None.
    """
    if not (root / TRACKER).is_file():  # Megatron writes metadata.json last
        return max((file.parent for file in root.glob("iter_*/metadata.json")), default=None)
    text = (root / TRACKER).read_text(errors="replace").strip()
    if not text.isdecimal() and text != RELEASE:
        raise DamagedError(f"{root / TRACKER} holds {text[:20]!r}: write the step to resume from")
    return root / RELEASE if text == RELEASE else folder_of(root, int(text))


def _common_state(folder: Path, contents: distcp.Contents) -> dict[str, Any]:
    """What is not sharded: in a file of its own up to Megatron 0.19, and among the shards since."""
    require_size(folder / "metadata.json", 1)
    if archive := contents.objects.get("common_state/shard_0_1"):
        common: dict[str, Any] = torch_save.read(archive)[0]
    else:
        common = torch_save.read(folder / "common.pt")
    return common


def _settings_in(common: dict[str, Any]) -> dict[str, Any]:
    """Our script's, or the stock script's arguments under the same names."""
    ours = dict(as_json(common.get("settings", {})))
    if "args" not in common:
        return ours
    args = as_json(common["args"])
    settings = ours | {STOCK_NAMES.get(name, name): value for name, value in args.items()}
    settings["vocab_size"] = args.get("padded_vocab_size")
    if args.get("group_query_attention") is False:
        settings["num_query_groups"] = None
    return {name: value for name, value in settings.items() if value is not None}


def _without_te(key: str) -> str:
    for name, with_te in ({NORM: _NORM_WITH_TE} | _LATENT_NORMS).items():
        key = key.replace(with_te, name)
    return key


def _read(folder: Path) -> Weights:
    contents = distcp.read(folder)
    common, tensors, optimizer_bytes = _common_state(folder, contents), {}, 0
    for key, tensor in contents.tensors.items():
        inner = key.removeprefix(LAYERS)
        if re.match(r"(chained_\d+\.)?optimizer\.", key):
            optimizer_bytes += tensor.nbytes
        elif inner == key or inner[0].isdecimal() or "layout_" in inner:
            tensors[key] = tensor
        else:
            tensors |= {f"{LAYERS}{at}.{inner}": tensor.at(at) for at in range(tensor.shape[0])}
    settings = _settings_in(common)
    return Weights(
        HOST,
        {_without_te(key): tensor for key, tensor in tensors.items()},
        settings,
        common.get("iteration"),
        with_version("Megatron torch_dist", tensors),
        {name: settings[field] for name, field in _LAYOUT.items() if field in settings},
        optimizer_bytes,
        functools.partial(checksums.verify, folder),
    )


def _moe_tensors(prefix: str, ours: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """A layer's state under Megatron's keys."""
    names = EXPERT_KEYS | SHARED_KEYS | OTHER_KEYS
    return {
        prefix + names.get(name, name): tensor.at(0) if name in SHARED_KEYS else tensor
        for name, tensor in ours.items()
    }


def origin_of(weights: Weights) -> dict[str, Any]:
    """Select what each checkpoint of a run must carry on, for the conversion back.

    Args:
        weights: the checkpoint that the run starts or resumes from.

    Returns:
        Some of its settings; none unless the model came from transformers.
    """
    settings = weights.settings
    return {name: settings[name] for name in (SOURCE_CONFIG, SOURCE_FILES) if name in settings}


def layer_settings(config: MoEConfig) -> dict[str, Any]:
    """Describe an MoE layer in Megatron's terms, as far as only those can say it.

    Args:
        config: the layer's.

    Returns:
        Fields of `TransformerConfig`.
    """
    return {
        "num_moe_experts": config.num_experts,
        "moe_ffn_hidden_size": config.hidden_dim,
        "moe_router_topk": config.top_k,
        "moe_router_pre_softmax": not config.renormalizes,
        "moe_aux_loss_coeff": config.losses.balance,
        "moe_z_loss_coeff": config.losses.z or None,
        "moe_input_jitter_eps": config.noise.jitter or None,
    }


def moe_settings(config: MoEConfig, pattern: list[int]) -> dict[str, Any]:
    """Describe MoE layers in Megatron's terms.

    Args:
        config: the layers'.
        pattern: for each transformer layer, 1 if it has experts and else 0.

    Returns:
        Fields of `TransformerConfig`.
    """
    return layer_settings(config) | {"moe_layer_freq": 1 if all(pattern) else pattern}


def _write(weights: Weights, root: Path) -> None:
    settings, tensors = weights.settings, dict(weights.tensors)
    for key in [key for key in tensors if key.endswith("mlp.router.weight")]:
        layer = key.removesuffix("mlp.router.weight")
        for kind in ("weight", "bias"):
            if layer + NORM + kind in tensors:
                tensors[layer + _NORM_WITH_TE + kind] = tensors[layer + NORM + kind]
    for key, tensor in list(tensors.items()) if settings.get("multi_latent_attention") else ():
        for name, other in ({NORM: _NORM_WITH_TE} | _LATENT_NORMS).items():
            tensors[key.replace(name, other)] = tensor  # there a dense layer's norm has both too
    counts = {t.shape[0] for key, t in tensors.items() if key.endswith("router.weight")}
    stacks = settings.get("moe_layer_freq", 1) == 1 and len(counts) <= 1
    for key in list(tensors):
        if found := LAYOUT.search(key):
            tensors[layout_key(int(found[1]), found[2], stacks)] = tensors.pop(key)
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


def _stacked_by_layer(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    result, layers = {}, defaultdict[str, dict[int, LazyTensor]](dict)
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


def _extra_states(key: str, tensor: LazyTensor, cut: int) -> Iterator[str]:
    """Each linear layer asks for one, though only fp8 puts anything in it."""
    if linear := re.fullmatch(r"(.*(?:\.linear_\w+|_latent_proj|output_layer))\.weight", key):
        shape = tensor.shape[:cut] or (1,)
        for corner in torch.ones(shape).nonzero().tolist():
            place = "_".join(".".join(map(str, numbers)) for numbers in (corner, shape))
            yield f"{linear[1]}._extra_state/shard_{place}"


def activation_of(settings: dict[str, Any]) -> str:
    """Find a model's activation.

    Args:
        settings: the model's.

    Returns:
        Its name in `MoEConfig`. `glu_of` has the rest of it.
    """
    names = {"swiglu": "swiglu", "squared_relu": "squared_relu", "quick_geglu": "swiglu"}
    return next((name for flag, name in names.items() if settings.get(flag)), "gelu")


def glu_of(settings: dict[str, Any], activation: str) -> dict[str, Any]:
    """Find the clamp, offset and sigmoid slope that a model's settings give its experts.

    Args:
        settings: the model's.
        activation: the experts'.

    Returns:
        The options `glu.*`, by path; none if that activation has no gate.
    """
    if not ACTIVATIONS[activation][1]:
        return {}
    quick = settings.get("quick_geglu") and activation == activation_of(settings)
    given = {"glu_linear_offset": 0.0} | settings
    options = {path: given.get(field) for field, path in GLU_FIELDS.items()}
    return options | {"glu.sigmoid_slope": QUICK_GELU_SLOPE if quick else 1.0}


class _Upcycling(Upcycling):
    linears = ("mlp.linear_fc1", "mlp.linear_fc2")

    def dense_options(self, settings: dict[str, Any], biased: bool) -> dict[str, Any]:
        activation = activation_of(settings)
        if not (glu := glu_of(settings, activation)):
            refuse_features(settings, dict.fromkeys(GLU_FIELDS), "an expert without a gate")
        soft_clamps = [
            "activation_func_tanh_clamp_scale",
            "activation_func_tanh_clamp_scale_linear",
        ]
        refuse_features(settings, dict.fromkeys(soft_clamps), "an expert")
        return {"activation": activation, "routing.bias": biased} | glu

    def moe_tensors(self, layer: str, state: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        return _moe_tensors(f"{layer}mlp.", state)

    def moe_settings(
        self, settings: dict[str, Any], configs: Mapping[str, MoEConfig | None]
    ) -> dict[str, Any]:
        pattern = [int(bool(configs[f"{LAYERS}{index}."])) for index in range(len(configs))]
        dense = {name: value for name, value in settings.items() if "moe_" not in name}
        return dense | moe_settings([*filter(None, configs.values())][-1], pattern)


class MegatronFormat(Format):
    """An `iter_NNNNNNN` or `release` folder in `torch_dist`, with our layer or Megatron's own."""

    name = host = HOST
    suffix = ""
    folder_entries = (TRACKER, RELEASE)
    upcycling = _Upcycling()

    def locate(self, path: Path) -> Path | None:
        if not path.is_dir():
            return None
        # By its name even if it has lost its files. `--ckpt-format torch` has a folder per rank.
        named = re.fullmatch(r"iter_\d+|release", path.name) and not (path / "mp_rank_00").exists()
        marked = any((path / name).exists() for name in (".metadata", "metadata.json"))
        return path if named or marked else None

    def read(self, path: Path, options: Options | None = None) -> Weights:
        return _read(path)

    def write(self, weights: Weights, path: Path) -> None:
        _write(weights, path)

    def needs_flags(self, weights: Weights) -> bool:
        return True

    def architecture(self, weights: Weights) -> dict[str, Any]:
        stamped = ("moe_",) if weights.layers else ()
        return {
            name: weights.settings.get(name, default)
            for name, default in architecture_fields(weights.settings).items()
            if weights.settings and name not in SHOWN_BY_TENSORS and not name.startswith(stamped)
        }

    def latest_in(self, folder: Path) -> Path | None:
        return latest_in(folder)

    def series(self, path: Path) -> list[Path]:
        return sorted(path.parent.glob("iter_*"), reverse=True)

    def how_to_resume(self, damaged: Path, whole: Path) -> str:
        return f"write {whole.name.removeprefix('iter_').lstrip('0')} into {TRACKER}"
