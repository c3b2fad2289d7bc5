"""The architectures of transformers that can be converted, as a table of names and options."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from moe_layers.options import ConfigError

DENSE_MATRICES = ("gate_proj", "up_proj", "down_proj")
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Every option that only some architectures have, with the value that leaves it out.
ABSENT: dict[str, Any] = {
    "attention_bias": False,  # on all four projections
    "qkv_bias": False, "mlp_bias": False, "clip_qkv": None,
    "use_qk_norm": False, "qk_norm_across_heads": False, "partial_rotary_factor": 1.0,
    "sliding_window": None, "use_sliding_window": True, "layer_types": None,
    "max_window_layers": 0, "alternate_windows": False,
    "kv_lora_rank": None, "q_lora_rank": None, "qk_nope_head_dim": None, "qk_rope_head_dim": None,
    "v_head_dim": None, "rope_interleave": True,
    "num_experts": None, "num_experts_per_tok": None, "moe_intermediate_size": None,
    "decoder_sparse_step": 1, "mlp_only_layers": None, "first_k_dense_replace": 0,
    "score": "softmax", "norm_topk_prob": True, "routed_scaling_factor": 1.0,
    "n_group": 1, "topk_group": 1, "router_aux_loss_coef": 0.0, "router_jitter_noise": 0.0,
    "shared_expert_intermediate_size": 0, "n_shared_experts": 0, "shared_gate": False,
}  # fmt: skip


class Family(NamedTuple):
    """An architecture of transformers.

    Attributes:
        architecture: its class.
        defaults: the keys of a config that it heeds, with transformers' value for an omitted one.
        fixed: the options of `ABSENT` that it always has.
        names: those of its keys that `ABSENT` calls otherwise.
        preset: our name for its routing; None for a dense model.
        block: what its files call an MoE layer.
        matrices: and an expert's gate, up and down projections.
        shared: and the shared expert, if it has one.
    """

    architecture: str
    defaults: dict[str, Any]
    fixed: Mapping[str, Any] = {}
    names: Mapping[str, str] = {}
    preset: str | None = None
    block: str = "mlp"
    matrices: tuple[str, str, str] = DENSE_MATRICES
    shared: str | None = None


_COMMON = {
    "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": None, "head_dim": None, "hidden_act": "silu", "attention_dropout": 0.0,
    "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False,
    "bos_token_id": None, "eos_token_id": None, "pad_token_id": None,
}  # fmt: skip
_LLAMA = _COMMON | {
    "intermediate_size": 11008, "max_position_embeddings": 2048, "attention_bias": False,
    "mlp_bias": False, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_MISTRAL = _COMMON | {
    "intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8,
    "sliding_window": 4096, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_MIXTRAL = _MISTRAL | {
    "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None, "num_local_experts": 8,
    "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001, "router_jitter_noise": 0.0,
}  # fmt: skip
_QWEN = _COMMON | {
    "vocab_size": 151936, "max_position_embeddings": 32768, "sliding_window": 4096,
    "use_sliding_window": False,
}  # fmt: skip
_WINDOW_BY_LAYER = {"max_window_layers": 28, "layer_types": None}
_QWEN2 = _QWEN | _WINDOW_BY_LAYER | {"intermediate_size": 22016, "num_key_value_heads": 32}
_QWEN3 = _QWEN2 | {"head_dim": 128, "attention_bias": False}
_QWEN_MOE = _QWEN | {
    "hidden_size": 2048, "num_hidden_layers": 24, "norm_topk_prob": False,
    "router_aux_loss_coef": 0.001, "decoder_sparse_step": 1, "mlp_only_layers": None,
}  # fmt: skip
_QWEN2_MOE = _QWEN_MOE | _WINDOW_BY_LAYER | {
    "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16,
    "qkv_bias": True, "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}  # fmt: skip
_QWEN3_MOE = _QWEN_MOE | {
    "intermediate_size": 6144, "num_key_value_heads": 4, "attention_bias": False,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
}  # fmt: skip
_OLMOE = _COMMON | {
    "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 16,
    "num_attention_heads": 16, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    "attention_bias": False, "clip_qkv": None, "num_experts": 64, "num_experts_per_tok": 8,
    "norm_topk_prob": False, "router_aux_loss_coef": 0.01, "eos_token_id": 50279, "pad_token_id": 1,
}  # fmt: skip
_DEEPSEEK_V3 = _COMMON | {
    "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
    "num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 4096,
    "attention_bias": False, "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": True, "n_routed_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1, "n_group": 8,
    "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True,
    "first_k_dense_replace": 3, "bos_token_id": 0, "eos_token_id": 1,
}  # fmt: skip
_GLM4_MOE = _COMMON | {
    "vocab_size": 151552, "intermediate_size": 10944, "num_hidden_layers": 46,
    "num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "attention_bias": False,
    "use_qk_norm": False, "n_routed_experts": 128, "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408, "n_shared_experts": 1, "n_group": 1, "topk_group": 1,
    "routed_scaling_factor": 1.0, "norm_topk_prob": True, "first_k_dense_replace": 1,
}  # fmt: skip
# A model is written as the first that can hold it, unless it came from another that still can.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA),
    "mistral": Family("MistralForCausalLM", _MISTRAL),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN2, {"qkv_bias": True}),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN3, {"use_qk_norm": True}),
    "ministral": Family("MinistralForCausalLM", _MISTRAL | {"layer_types": None}),
    "mixtral": Family(
        "MixtralForCausalLM", _MIXTRAL, names={"num_local_experts": "num_experts"},
        preset="mixtral", block="block_sparse_moe", matrices=("w1", "w3", "w2"),
    ),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _QWEN3_MOE, {"use_qk_norm": True}, preset="qwen3"),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM", _QWEN2_MOE, {"alternate_windows": True, "shared_gate": True},
        preset="qwen3", shared="shared_expert",
    ),
    "olmoe": Family(
        "OlmoeForCausalLM", _OLMOE, {"use_qk_norm": True, "qk_norm_across_heads": True},
        preset="qwen3",
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM", _DEEPSEEK_V3, {"use_qk_norm": True, "score": "sigmoid"},
        {"n_routed_experts": "num_experts"}, "deepseek_v3", shared="shared_experts",
    ),
    # DeepSeek-V3's experts without its latent attention.
    "glm4_moe": Family(
        "Glm4MoeForCausalLM", _GLM4_MOE, {"score": "sigmoid"},
        {"n_routed_experts": "num_experts", "attention_bias": "qkv_bias"}, "deepseek_v3",
        shared="shared_experts",
    ),
}  # fmt: skip


def kind_of(config: dict[str, Any]) -> str:
    """Find a model's family, or refuse it.

    Args:
        config: its `config.json`.

    Returns:
        A key of `FAMILIES`.
    """
    classes = config.get("architectures") or ()
    by_class = (kind for kind, family in FAMILIES.items() if family.architecture in classes)
    kind = config.get("model_type") or next(by_class, None)
    if kind == "mistral" and "layer_types" in config:  # as transformers' `AutoConfig` decides
        return "ministral"
    if kind not in FAMILIES:
        raise ConfigError(f"model_type={kind!r} cannot be converted: use {', '.join(FAMILIES)}")
    return str(kind)
