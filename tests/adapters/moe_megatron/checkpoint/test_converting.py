"""transformers' models through Megatron and back, and upcycling."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from moe_layers import convert_checkpoint, inspect_checkpoint, upcycle_checkpoint
from support.megatron_flags import SPEC
from support.oracle import assert_same_bits, relative_error

SIZES = {
    "vocab_size": 128, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16,
    "num_experts_per_tok": 2, "initializer_range": 0.3, "rms_norm_eps": 1e-2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
}  # fmt: skip
CONFIGS = {
    "mixtral": transformers.MixtralConfig(num_local_experts=4, **SIZES),
    "qwen3": transformers.Qwen3MoeConfig(
        num_experts=4, moe_intermediate_size=6, head_dim=8, mlp_only_layers=[0],
        tie_word_embeddings=True, **SIZES,
    ),
}  # fmt: skip
LLAMA_LIKE = "--swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope"
TOKENS = torch.arange(48).view(3, 16) * 5 % 128


def saved_by_transformers(name, folder, **options):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name])
    for key, weight in model.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * ("norm" in key)
    model.save_pretrained(folder, **options)
    return model


def logits_of(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values())
    return model(TOKENS).logits


def run_flags(tiny):
    """The data and the schedule, and nothing of the model."""
    data = " ".join(tiny.split()[:2])
    return (
        f"{data} --seq-length 16 --micro-batch-size 2 --global-batch-size 2 --train-iters 9 --lr 1"
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_there_and_back(one_rank, tiny, tmp_path, name):
    theirs, ours, back = (tmp_path / folder for folder in ("theirs", "ours", "back"))
    model = saved_by_transformers(name, theirs, max_shard_size="10kB")
    words = convert_checkpoint(theirs, ours)
    flags = f"{run_flags(tiny)} {' '.join(words)} --load {ours}"
    for layer in (flags, flags.replace(SPEC, "")):  # ours, and Megatron's own
        assert relative_error(one_rank.logits(layer, TOKENS)[0], logits_of(theirs)) < 1e-5
    convert_checkpoint(ours, tmp_path / "merged.safetensors")
    convert_checkpoint(tmp_path / "merged.safetensors", back, "transformers")
    found = transformers.AutoModelForCausalLM.from_pretrained(back)
    assert_same_bits(found.state_dict(), model.state_dict())
    assert torch.equal(logits_of(back), logits_of(theirs))


@pytest.mark.parametrize(
    "more", [SPEC, "--qk-layernorm --moe-layer-freq 2 --moe-router-pre-softmax"]
)
def test_what_megatron_trained_runs_in_transformers(one_rank, tiny, tmp_path, more):
    flags = f"{tiny} {LLAMA_LIKE} {more} --save {tmp_path / 'run'}"
    one_rank.train(flags, 3, save=True)
    convert_checkpoint(tmp_path / "run", tmp_path / "model", "transformers")
    assert relative_error(logits_of(tmp_path / "model"), one_rank.logits(flags, TOKENS)[0]) < 1e-5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "normalization='LayerNorm'"),
        (f"{LLAMA_LIKE} --moe-routing-score sigmoid", "routing.score='sigmoid'"),
        (f"{LLAMA_LIKE} --moe-layer-freq [0,1]", "moe_layer_freq=.* Mixtral"),
        (f"{LLAMA_LIKE} --sparse-attention bigbird", "--sparse-attention"),
    ],
)
def test_what_transformers_lacks_is_refused_by_name(one_rank, tiny, tmp_path, flags, message):
    one_rank.train(f"{tiny} {SPEC} {flags} --save {tmp_path / 'run'}", 1, save=True)
    with pytest.raises(ValueError, match=message):
        convert_checkpoint(tmp_path / "run", tmp_path / "model", "transformers")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"sliding_window": 4}, {}, "sliding_window=4"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "rope_type='yarn'"),
        ({"model_type": "llama"}, {}, "model_type='llama'"),
        ({"num_local_experts": 5}, {}, r"lacks the tensor .*experts\.4\.w1"),
        ({}, {"model.norm.bias": torch.ones(16)}, "holds model.norm.bias"),
        ({}, {"model.norm.weight": torch.ones(15)}, r"model.norm.weight has shape \[15\]"),
    ],
)
def test_what_megatron_lacks_or_misses_is_named(tmp_path, settings, tensors, message):
    saved_by_transformers("mixtral", folder := tmp_path / "model")
    config, file = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file({name: t.clone() for name, t in load_file(file).items()} | tensors, file)
    with pytest.raises(ValueError, match=message):
        convert_checkpoint(folder, tmp_path / "ours")


@pytest.mark.parametrize(
    ("model", "options", "every"),
    [
        ("", {"num_experts": 4}, 1),
        (LLAMA_LIKE, {"num_experts": 8, "top_k": 4, "hidden_dim": 12, "preset": "deepseek_v3"}, 2),
    ],
    ids=["copies", "slices"],
)
def test_an_upcycled_model_starts_as_the_dense_one(one_rank, tiny, tmp_path, model, options, every):
    dense = f"{tiny.split(' --num-experts')[0]} {model} --save {tmp_path / 'dense'}"
    one_rank.train(dense, 2, save=True)
    words = upcycle_checkpoint(tmp_path / "dense", tmp_path / "moe", options, every=every)
    assert len(inspect_checkpoint(tmp_path / "moe").layers) == 2 // every
    flags = f"{run_flags(tiny)} {' '.join(words)} --load {tmp_path / 'moe'}"
    (found,), (expected,) = (one_rank.logits(one, TOKENS) for one in (flags, dense))
    assert relative_error(found, expected) < 1e-5
    assert [record["step"] for record in one_rank.train(flags, 2)[0]] == [1, 2]
