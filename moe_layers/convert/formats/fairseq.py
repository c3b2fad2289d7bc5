"""fairseq's one-file checkpoints. `Weights.settings` are its flags in one flat dict."""

import argparse
import functools
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_layers.checkpoint.files import torch_save
from moe_layers.checkpoint.files.pickles import as_json
from moe_layers.checkpoint.lazy import LazyTensor
from moe_layers.checkpoint.weights import (
    TensorPool,
    Weights,
    refuse_features,
    total_bytes,
    with_version,
)
from moe_layers.config import MoEConfig
from moe_layers.convert.options import Options
from moe_layers.convert.protocol import Format, Upcycling
from moe_layers.options import ConfigError, as_text, flatten

logger = logging.getLogger(__name__)

HOST = "fairseq"
LAYOUT_KEY = "moe_layout"  # in `extra_state`
ACTIVATIONS = {
    "relu": "relu",
    "relu_squared": "squared_relu",
    "gelu": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}
# The encoder's fast path keeps a second copy of these weights, which never gets a gradient.
SHADOWS = [
    f"{name}_{kind}"
    for name in ("in_proj", "out_proj", "fc1", "fc2")
    for kind in ("weight", "bias")
]
POLICIES = {"all": "best", "sampling": "sampled", "random": "random"}
# Options that go by the name they have on fairseq's branches.
_BRANCH_NAMES = {
    "num_experts": "moe_expert_count",
    "hidden_dim": "moe_expert_ffn_dim",
    "noise.output_masking": "moe_eom",
}
# The stock flags give the width, and the criterion weighs the balance loss.
WITHOUT_FLAG = ("model_dim", "losses.balance")
# The groups of a config that opening a model needs, and the flag that names each one's kind.
_GROUPS = {"bpe": "bpe", "tokenizer": "tokenizer", "task": "task", "model": "arch"}
# The setting that holds the criterion's group. Among the others, it would make every tool that
# opens the model look that criterion up.
CRITERION = "criterion_settings"
# The criteria that have a twin, `moe_<name>`.
CRITERIA = (
    "cross_entropy", "label_smoothed_cross_entropy", "adaptive_loss", "masked_lm",
    "sentence_prediction", "sentence_ranking", "label_smoothed_cross_entropy_with_ctc", "wav2vec",
    "hubert", "ctc",
)  # fmt: skip
# The architectures of the models `transformer` and `transformer_lm`, and the others with a twin.
_PLAIN_TRANSFORMERS = (
    r"transformer(_tiny|_iwslt_de_en|(_vaswani)?_wmt_en_(de|fr)(_big(_t2t)?)?)?"
    r"|transformer_lm(_big|(_baevski)?_(wiki103|gbw)|_gpt([23]_\w+)?)?"
)
_OTHER_TWINS = (
    r"roberta(_base|_large|_prenorm)?|xlm|m?bart_(base|large)|mbart_base_wmt20"
    r"|s2t_transformer(_xs|_[sml]p?)?|wav2vec2|hubert|(wav2vec|hubert)_ctc"
)
# What changes a model's output without changing a tensor's shape.
_OF_THE_FUNCTION = (
    r"activation_fn|\w+_attention_heads|\w+_normalize_before|no_scale_embedding"
    r"|share_\w+_embed(dings)?|cross_self_attention|layer_norm_first|document_ends"
)


def field_of(path: str) -> str:
    """Name one of the layer's options as fairseq's checkpoints store it.

    Args:
        path: its path in `MoEConfig`, such as `capacity.factor`.

    Returns:
        The field of the model's config.
    """
    return _BRANCH_NAMES.get(path, "moe_" + path.replace(".", "_"))


def settings_in(state: dict[str, Any]) -> dict[str, Any]:
    """Collect what describes a checkpoint's model, task and tokenizer.

    Args:
        state: the checkpoint, with `cfg` or with `args`.

    Returns:
        The values by field, in one flat dict.
    """
    if state.get("cfg") is None:
        return dict(as_json(state.get("args")) or {})
    cfg, settings = as_json(state["cfg"]), dict[str, Any]()
    for group, naming in _GROUPS.items():
        for name, value in (cfg.get(group) or {}).items():
            inner = value.items() if name in ("encoder", "decoder", "quant_noise") and value else ()
            settings |= {f"{name}_{key}": one for key, one in inner} if inner else {name: value}
        if kind := settings.pop("_name", None):
            settings.setdefault(naming, kind)
    criterion = {name: _resolved(one, cfg) for name, one in (cfg.get("criterion") or {}).items()}
    if folder := (cfg.get("common") or {}).get("user_dir"):
        settings["user_dir"] = folder
    resolved = {name: _resolved(value, cfg) for name, value in settings.items()}
    return resolved | ({CRITERION: criterion} if criterion else {})


def _resolved(value: Any, cfg: dict[str, Any]) -> Any:
    """The `moe` branch saves references such as ${task.tokens_per_sample} as they are."""
    for _ in range(4):
        if isinstance(value, str) and (reference := re.fullmatch(r"\$\{([\w.]+)\}", value)):
            value = cfg
            for name in reference[1].split("."):
                value = (value or {}).get(name)
    return value


def step_in(state: dict[str, Any]) -> int | None:
    """Read a checkpoint's step.

    Args:
        state: the checkpoint.

    Returns:
        Its number of updates, or None.
    """
    history = state.get("optimizer_history") or [{}]
    step: int | None = history[-1].get("num_updates")
    return step


def layout_in(state: dict[str, Any]) -> dict[str, int]:
    """Read a checkpoint's parallel layout.

    Args:
        state: the checkpoint.

    Returns:
        The sizes that it records.
    """
    ranks = (as_json(state.get("cfg")) or {}).get("distributed_training", {})
    known = {"ranks": ranks["distributed_world_size"]} if ranks else {}
    return dict((state.get("extra_state") or {}).get(LAYOUT_KEY, known))


def _dictionaries_in(state: dict[str, Any]) -> dict[str, Any]:
    """Those that a speech task has saved, as a setting. Fine-tuning has no files for them."""
    saved = {
        name: value
        for name, value in (as_json(state.get("task_state")) or {}).items()
        if all(
            isinstance(one, dict) and "symbols" in one
            for one in (value if isinstance(value, list) else [value])
        )
    }
    return {"task_dictionaries": saved} if saved else {}


def _read(path: Path) -> Weights:
    state = torch_save.read(path)
    tensors = TensorPool(state["model"], path).rest()
    return Weights(
        HOST,
        tensors,
        settings_in(state) | _dictionaries_in(state),
        step_in(state),
        with_version("fairseq", tensors),
        layout_in(state),
        total_bytes(state.get("last_optimizer_state")),
        functools.partial(torch_save.verify, path),
    )


def _write(weights: Weights, path: Path) -> None:
    """In the form with `args`, from which fairseq picks the flags that it knows."""
    history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {"best": None}}
    content = {
        "args": argparse.Namespace(**weights.settings),
        "model": weights.tensors,
        "optimizer_history": [history | {"num_updates": weights.step or 0}],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }
    torch_save.write(path, content)


def activation_of(settings: dict[str, Any]) -> str:
    """Find a model's activation.

    Args:
        settings: the model's.

    Returns:
        Its name in `MoEConfig`.
    """
    if (name := settings.get("activation_fn") or "relu") not in ACTIVATIONS:
        raise ConfigError(f"activation_fn={name!r} has no fused kernel: the experts cannot have it")
    return ACTIVATIONS[name]


def is_plain_transformer(arch: str) -> bool:
    """Tell the stock architectures of `transformer` and `transformer_lm` from all others.

    Args:
        arch: an architecture's name, without `moe_`.

    Returns:
        Whether it is one of them.
    """
    return bool(re.fullmatch(_PLAIN_TRANSFORMERS, arch))


def _stock_arch(settings: dict[str, Any]) -> str:
    return str(settings["arch"]).removeprefix("moe_")


def _twin_of(settings: dict[str, Any]) -> str:
    """The architecture, without `moe_`, that builds the model of these settings."""
    arch = _stock_arch(settings)
    is_own = Path(settings.get("user_dir") or "moe_fairseq").name != "moe_fairseq"
    is_other_model = arch.endswith(("_align", "_from_pretrained_xlm"))
    of_a_fork = arch.startswith("transformer") and not is_own and not is_other_model
    if is_plain_transformer(arch) or of_a_fork:
        # The settings hold every size, so a named variant, which stock fairseq may lack, can go.
        return "transformer_lm" if arch.startswith("transformer_lm") else "transformer"
    if settings.get("w2v_args"):
        raise ConfigError(
            f"arch={arch!r} cannot be converted: it builds its layers from the pretrained model's "
            "flags. Upcycle that model, and fine-tune the result"
        )
    if not re.fullmatch(_OTHER_TWINS, arch):
        logger.warning(
            "moe-layers: %s has no MoE twin of ours: the new model needs a --user-dir that calls "
            "moe_fairseq.register_moe_model",
            arch,
        )
    return arch


def with_moe(settings: dict[str, Any], configs: dict[str, MoEConfig]) -> dict[str, Any]:
    """Turn a model's settings into those of our architecture.

    Args:
        settings: those of a dense model, or of a branch's MoE model.
        configs: the MoE layers, by the start of their keys, such as `decoder.layers.1.`.

    Returns:
        The new settings.
    """
    arch = _twin_of(settings)
    of_loss = ("moe_gate_loss_wt", "moe_gate_loss_combine_method")
    kept = {name: one for name, one in settings.items() if "moe_" not in name or name in of_loss}
    kept |= {"arch": f"moe_{arch}", "user_dir": None}
    index_of = {layer: int(re.findall(r"\.(\d+)(?=\.)", layer)[-1]) for layer in configs}
    if is_plain_transformer(arch):
        for stack in ("encoder", "decoder"):
            if indices := sorted(index_of[layer] for layer in configs if layer.startswith(stack)):
                kept[f"{stack}_moe_layers"] = ",".join(map(str, indices))
    else:  # only upcycled, so at even steps; the keys do not tell an encoder from a decoder
        kept["moe_freq"] = min(index_of.values()) + 1
    plain_config, (first, *others) = flatten(MoEConfig(1, 1, 1, 1)), map(flatten, configs.values())
    for path, value in first.items():
        if path not in WITHOUT_FLAG and any(other[path] != value for other in others):
            if path == "hidden_dim":
                continue  # then each is as wide as its stack's dense layers, or loading says so
            raise ConfigError(f"the layers differ in {path}, which one flag cannot give")
        always = path in ("hidden_dim", "num_experts", "top_k", "activation", "bias", "dropout")
        if path not in WITHOUT_FLAG and (always or value != plain_config[path]):
            kept[field_of(path)] = as_text(value) if isinstance(value, bool) else value
    if not is_plain_transformer(arch) and first["dropout"] == settings.get("activation_dropout"):
        del kept[field_of("dropout")]  # so that it follows the one that fine-tuning sets
    return kept


class _Upcycling(Upcycling):
    linears = ("fc1", "fc2")
    obsolete = tuple(SHADOWS)
    layer_pattern = r".+\.(\d+)\.(?:[^\d.][^.]*\.)*"  # the last number in a key is the index
    landmarks = ("self_attn.out_proj.weight",)

    def dense_options(self, settings: dict[str, Any], biased: bool) -> dict[str, Any]:
        refuse_features(settings, dict.fromkeys(["scale_fc", "base_layers"]), "an expert")
        dropout = settings.get("activation_dropout") or settings.get("relu_dropout")
        if not (settings.get("activation_fn") or is_plain_transformer(_stock_arch(settings))):
            return {"dropout": dropout}  # a user's own model may have the activation in its code
        return {"activation": activation_of(settings), "dropout": dropout}

    def moe_tensors(self, layer: str, state: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        return {f"{layer}moe_layer.{name}": tensor for name, tensor in state.items()}

    def moe_settings(
        self, settings: dict[str, Any], configs: Mapping[str, MoEConfig | None]
    ) -> dict[str, Any]:
        return with_moe(settings, {layer: config for layer, config in configs.items() if config})


class FairseqFormat(Format):
    """A checkpoint of stock fairseq, dense or with our layers."""

    name = host = HOST
    suffix = ".pt"
    upcycling = _Upcycling()

    def locate(self, path: Path) -> Path | None:
        content = torch_save.read(path) if path.is_file() else None
        return path if isinstance(content, dict) and "optimizer_history" in content else None

    def read(self, path: Path, options: Options | None = None) -> Weights:
        return _read(path)

    def write(self, weights: Weights, path: Path) -> None:
        _write(weights, path)

    def needs_flags(self, weights: Weights) -> bool:
        return bool(weights.layers)

    def architecture(self, weights: Weights) -> dict[str, Any]:
        settings = weights.settings
        return {
            name: settings[name] or False
            for name in settings
            if re.fullmatch(_OF_THE_FUNCTION, name)
        }

    def latest_in(self, folder: Path) -> Path | None:
        return folder / "checkpoint_last.pt" if any(folder.glob("checkpoint*.pt")) else None

    def series(self, path: Path) -> list[Path] | None:
        if not path.name.startswith("checkpoint"):
            return None
        return sorted(path.parent.glob("checkpoint*.pt"), key=lambda file: -file.stat().st_mtime_ns)

    def how_to_resume(self, damaged: Path, whole: Path) -> str:
        return f"copy it over {damaged.name}"
