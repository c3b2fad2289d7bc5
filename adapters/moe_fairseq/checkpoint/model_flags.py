"""The flags that `moe-layers convert`, `upcycle` and `inspect` print for a fairseq model.

The core runs this file alone, so it imports neither fairseq nor the rest of the adapter.
"""

import re
from typing import Any

from moe_layers.checkpoint.weights import Weights
from moe_layers.convert.formats.fairseq import CRITERIA, CRITERION, is_plain_transformer

_OURS = (
    r"arch|sparse_attention.*|document_ends"
    r"|(\w+coder_)?moe_(?!metrics|gradients|stop_file|gate_loss|\w+_parallel_size|blend|wandb"
    r"|eval_every|keep_checkpoints|total_steps|flops_per_token).*"
)
_OF_THE_MODEL = (
    rf"{_OURS}|activation_fn|share_\w+_embed(dings)?|decoder_output_dim"
    r"|(en|de)coder_(layers|(ffn_)?embed_dim|attention_heads|normalize_before|learned_pos)"
    r"|layernorm_embedding|no_(scale_embedding|token_positional_embeddings|decoder_final_norm)"
    r"|(attention_|activation_)?dropout|(en|de)coder_layerdrop|(no_cross|cross_self)_attention"
    r"|scale_(fc|attn|heads|resids)|tie_adaptive_\w+"
)
_OF_LAYERS = (
    r"activation_fn|(attention_|activation_)?dropout"
    r"|(en|de)coder_(layers|(ffn_)?embed_dim|attention_heads)"
)
# By architecture. Each has only some of the transformer's flags, and some of its own.
_OF_OTHER_MODELS = {
    r"roberta.*|xlm": rf"{_OF_LAYERS}|encoder_(normalize_before|layerdrop)|layernorm_embedding"
    r"|max_positions|pooler_\w+|untie_weights_roberta|spectral_norm_classification_head",
    r"s2t_transformer(_\w\w?)?": rf"{_OF_LAYERS}|(en|de)coder_normalize_before|layernorm_embedding"
    r"|conv_(kernel_sizes|channels)|no_scale_embedding|share_decoder_input_output_embed",
    r"wav2vec2|hubert": rf"{_OF_LAYERS}|encoder_layerdrop|dropout_(input|features)|extractor_mode"
    r"|layer_norm_first|conv_\w+|pos_conv_depth|final_dim|untie_final_proj|target_glu|logit_temp"
    r"|quantize\w+|same_quantizer|latent_\w+|feature_grad_mult|(no_)?mask_\w+|\w*negatives\w*"
    r"|skip_(masked|nomask)|\w+_multiple",
}
_BART = r"m?bart_(base|large)(_wmt20)?"
# For these, 0 is what leaving them out means.
_OFF_AT_ZERO = r".*(moe_freq|layerdrop)|ignore_prefix_size"
_OF_THE_CRITERION = (
    "label_smoothing", "ignore_prefix_size", "sentence_avg", "moe_gate_loss_wt",
    "moe_gate_loss_combine_method", "regression_target", "classification_head_name",
    "ranking_head_name", "infonce", "loss_weights", "pred_masked_weight", "pred_nomask_weight",
    "zero_infinity", "ctc_weight",
)  # fmt: skip


def model_flags(weights: Weights) -> list[str]:
    """Translate a checkpoint's settings into flags.

    Args:
        weights: a fairseq model.

    Returns:
        The words with which `fairseq-train` builds it, and finds the same loss.
    """
    words = []
    for name, value in (_criterion(weights) | _model(weights.settings)).items():
        off = value is None or value is False or (value == 0 and re.fullmatch(_OFF_AT_ZERO, name))
        if not off:
            words += ["--" + name.replace("_", "-"), *([] if value is True else [_word(value)])]
    return words


def _word(value: Any) -> str:
    return str(value).replace(" ", "") if isinstance(value, list) else str(value)


def _criterion(weights: Weights) -> dict[str, Any]:
    """A dense model's criterion becomes its twin with the balance loss."""
    saved = weights.settings.get(CRITERION, weights.settings)
    name = saved.get("_name") or saved.get("criterion")
    values = {key: saved.get(key) for key in _OF_THE_CRITERION}
    if balances := {config.losses.balance for config in weights.layers.values()}:
        name = name or "cross_entropy"
        name = f"moe_{name}" if name in CRITERIA else name
        if values["moe_gate_loss_wt"] is None and len(balances) == 1:  # else each keeps its own
            values["moe_gate_loss_wt"] = balances.pop()
    return {"criterion": name} | values


def _model(settings: dict[str, Any]) -> dict[str, Any]:
    arch = settings.get("arch", "")
    stock = arch.removeprefix("moe_")
    known = [flags for names, flags in _OF_OTHER_MODELS.items() if re.fullmatch(names, stock)]
    is_bart = re.fullmatch(_BART, stock)
    if known or not (arch == stock or is_bart or is_plain_transformer(stock)):
        wanted = "|".join([_OURS, *known])  # the flags of a user's own model are not known here
        return {name: value for name, value in settings.items() if re.fullmatch(wanted, name)}
    patterns = [_OF_THE_MODEL, *([r"pooler_\w+"] if is_bart else [])]
    if "_lm" in arch:
        length = settings.get("max_target_positions") or settings.get("tokens_per_sample")
        settings = settings | {"max_target_positions": length, "max_source_positions": None}
        patterns += ["decoder_input_dim"]
    if not settings.get("activation_dropout") and settings.get("relu_dropout"):
        settings = settings | {"activation_dropout": settings["relu_dropout"]}  # its older name
    # Only these have tensors whose shapes follow the longest sequence.
    if any(map(settings.get, ("encoder_learned_pos", "decoder_learned_pos", "sparse_attention"))):
        patterns += ["max_(source|target)_positions"]
    if settings.get("adaptive_softmax_cutoff"):
        patterns += ["adaptive_softmax_.*"]
    if settings.get("adaptive_input"):
        patterns += ["adaptive_input.*"]
    wanted = "|".join(patterns)
    return {name: value for name, value in settings.items() if re.fullmatch(wanted, name)}
