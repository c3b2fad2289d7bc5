"""Tiny models of transformers' architectures."""

import dataclasses
import importlib
import re
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

import moe_transformers

VOCABULARY = 64
INDEXER = {"mode": "topk", "scorer": "indexer", "block": 16, "num_blocks": 4}
# The first pattern that matches a config's field gives its value.
SIZES = {
    r"(pad|bos|eos)_token_id": 0,
    r"vocab_size.*|unpadded_vocab_size|ngram_vocab_size_base": VOCABULARY,
    r"hidden_size|moe_hidden_size": 32,
    r".*(intermediate_size|ffn_hidden_size)|share_expert_dim|router_hidden_size": 16,
    r"num_hidden_layers|num_layers|max_window_layers": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|zero_expert_num": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"n_groups?|topk_group|o_groups|first_k_dense_replace": 1,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*_rank|hc_lowrank|.*state(_size)?": 8,
    r".*head_dim|hidden_size_per_layer_input|.*chunk_size|split_ngram_parts": 16,
    r".*_heads": 4,
    r"sliding_window(_size)?": 7,
    r"max_position_embeddings": 256,
    r"swiglu_limit": 0.5,  # so that it clamps
    r"hc_sinkhorn_iters|heads_per_ngram": 2,
}


def _mrope(*sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [*sections]}
    return {"rope_parameters": rope}


_QWEN4 = {
    "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}  # fmt: skip
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
EXCEPTIONS = {
    "bailing_hybrid": _HYBRID,
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "diffusion_gemma": {"moe_intermediate_size": 16, "global_head_dim": 16},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": _mrope(1, 1, 2) | {"moe_intermediate_size": [16, 16]},
    "gemma4": {"enable_moe_block": True, "moe_intermediate_size": 16, "global_head_dim": 16},
    "glm4v_moe": _mrope(1, 1, 0),
    "glm5_next": {"qk_rope_head_dim": 0},
    "granitemoehybrid": _HYBRID,
    "hunyuan_v1_moe": {"head_dim": 8},
    "hy_v4_vl": _mrope(2, 1, 1),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "kolibri1_1": {"num_key_value_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "muse_spark": {"num_hidden_layers": 2},  # with four, eager itself is 3e-5 from fp64
    "qwen4_exp": _QWEN4,
    "qwen4_moe": _QWEN4,
    "step3p7": {"sliding_window": 7},
    "zaya": {"num_experts_per_tok": 1},
}


def architectures():
    """Those that use `ExpertsInterface`."""
    files = sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py"))
    return [f.parent.name for f in files if b"@use_experts_implementation" in f.read_bytes()]


def _text_model_class(name):
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    classes = [
        kind
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel)
        and kind.__module__ == module.__name__ and "PreTrained" not in kind.__name__
        and any("expert" in field.name for field in dataclasses.fields(kind.config_class))
    ]  # fmt: skip
    return next((kind for kind in classes if kind.__name__.endswith("ForCausalLM")), classes[0])


def tiny_architecture(name, **changes):
    """Its language model, or its text model, with eager experts and attention."""
    kind, values = _text_model_class(name), {}
    for field in dataclasses.fields(kind.config_class):
        size = next((size for key, size in SIZES.items() if re.fullmatch(key, field.name)), None)
        if size is not None and (field.default is not None or "expert" in field.name):
            values[field.name] = size
    config = kind.config_class(**values | EXCEPTIONS.get(name, {}) | changes)
    config._attn_implementation = config._experts_implementation = "eager"
    return stirred(kind(config).eval())


def stirred(model):
    """Initial weights are so small, or zero, that many a fault would change nothing."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "embed_tokens" in name:  # a first norm would magnify small ones' rounding errors
                weight.normal_()
            elif weight.dim() > 1:
                weight.normal_(std=0.1)
            elif name.endswith(("bias", "sinks")):
                weight.normal_(std=0.5)
    return model


def tiny(model_type="qwen3_moe", attention="moe_layers", experts="moe_layers", **changes):
    """Two layers with grouped heads. The weights are the same at every call."""
    values = {
        "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 16, "head_dim": 8,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 256, "pad_token_id": 0, "eos_token_id": None,
        "bos_token_id": None,
    }  # fmt: skip
    if model_type in ("qwen3_moe", "gpt_oss"):
        values |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **values | changes)
        implementations = {"attn_implementation": attention, "experts_implementation": experts}
        return stirred(AutoModelForCausalLM.from_config(config, **implementations))


def tokens(batch=2, length=90):
    source = torch.Generator().manual_seed(length)
    return torch.randint(1, VOCABULARY, (batch, length), generator=source)


def gradients(model):
    return {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


def output_and_gradients(model, ids, **inputs):
    """The logits, or a text model's last states, on real tokens; and every weight's gradient."""
    model.zero_grad()
    output = model(input_ids=ids, use_cache=False, **inputs)[0]
    if (mask := inputs.get("attention_mask")) is not None and mask.dim() == 2:
        output = output[mask.bool()]
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    (output * direction).sum().backward()
    return {"output": output.detach(), **gradients(model)}


def assert_same(found, expected, tolerance=1e-5):
    """Each tensor within `tolerance` of its largest element, or of 1 if that is less."""
    assert found.keys() == expected.keys()
    for name, one in expected.items():
        error = (found[name] - one).abs().max() / one.abs().max().clamp(min=1)
        assert error <= tolerance, f"{name}: {error:.1e}"


def with_layout(options, model_type="llama", **changes):
    model = tiny(model_type, "eager", **changes)
    moe_transformers.set_attention_layout(model, **options)
    return model
