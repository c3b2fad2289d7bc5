"""Each architecture and option of transformers gives its logits in Megatron, and comes back."""

import json
import shlex

import pytest
import torch
import transformers

from moe_layers import convert_checkpoint, upcycle_checkpoint
from moe_layers.checkpoint.weights import Weights
from moe_layers.convert.formats.transformers.matching import complete_settings
from support.commands import command, prepared_command
from support.oracle import relative_error
from support.pretrained import load_model, save_model

TOKENS = torch.arange(48).view(3, 16) * 5 % 128
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"factor": 4.0, "original_max_position_embeddings": 4096, "beta_fast": 500.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
GROUPED = {
    "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 6, "n_group": 4,
    "topk_group": 2, "n_shared_experts": 2, "first_k_dense_replace": 1,
}  # fmt: skip
LATENT = GROUPED | {
    "num_key_value_heads": 4, "kv_lora_rank": 6, "q_lora_rank": 10, "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 8, "v_head_dim": 6,
}  # fmt: skip


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, **options}}


MODELS = {
    "llama3": ("llama", {"head_dim": 16, **rope("llama3", factor=32.0, **LLAMA3)}),
    "llama with biases": ("llama", {"attention_bias": True, **rope("linear", factor=2.0)}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", WINDOW | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16, **rope("yarn", **YARN)}),
    "qwen2_moe": ("qwen2_moe", WINDOW | EXPERTS | {"shared_expert_intermediate_size": 10}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": (
        "deepseek_v3", LATENT | rope("yarn", mscale=1.0, mscale_all_dim=0.7, **YARN),
    ),
    "glm4_moe": ("glm4_moe", GROUPED | {"head_dim": 8, "attention_bias": True}),
}  # fmt: skip


def run_flags(tiny):
    sizes = "--seq-length 16 --micro-batch-size 2 --global-batch-size 2 --train-iters 9 --lr 0.01"
    return f"{' '.join(tiny.split()[:2])} {sizes}"


def assert_logits(one_rank, flags, folder):
    expected = load_model(folder)(TOKENS).logits
    found = one_rank.logits(flags, TOKENS)[0][..., : expected.shape[-1]]
    assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_in_by_flags_and_by_a_recipe_and_out_after_a_step(one_rank, tiny, tmp_path, name):
    kind, options = MODELS[name]
    theirs, ours, run, back = (tmp_path / one for one in ("theirs", "ours", "run", "back"))
    words = convert_checkpoint(save_model(theirs, kind, **options), ours)
    assert_logits(one_rank, f"{run_flags(tiny)} {' '.join(words)} --load {ours}", theirs)

    (text := tmp_path / "text.txt").write_text("a model comes in, learns, and goes out. " * 9)
    printed = prepared_command(
        "megatron_upcycle", f"train.init_from={theirs}", f"out={run}", f"data.text={text}",
        "moe=null", "data.sequence_length=16", "train.micro_batches=1", "train.steps=1",
        "train.warmup_steps=0", "train.lr=0.01", "train.eval_every=null",
    )  # fmt: skip
    assert_logits(one_rank, flags := " ".join(shlex.split(printed)[3:]), theirs)
    one_rank.run_printed(printed)
    convert_checkpoint(run, back, "transformers")
    assert_logits(one_rank, flags, back)
    before, after = (json.loads((one / "config.json").read_text()) for one in (theirs, back))
    assert after == before | ({"mlp_bias": True} if "biases" in name else {})


@pytest.mark.parametrize(
    ("name", "every", "becomes"),
    [
        ("llama3", 1, "mixtral"), ("mistral", 1, "mixtral"), ("qwen2", 1, "qwen2_moe"),
        ("qwen3", 2, "qwen3_moe"), ("llama3", 2, "qwen2_moe"),
    ],
)  # fmt: skip
def test_an_upcycled_model_is_the_dense_one_in_transformers(tmp_path, name, every, becomes):
    kind, options = MODELS[name]
    dense = save_model(tmp_path / "dense", kind, **options)
    experts = {"num_experts": 6, "top_k": 3, "hidden_dim": 4}
    upcycle_checkpoint(dense, tmp_path / "moe", experts, every=every)
    convert_checkpoint(tmp_path / "moe", tmp_path / "back", "transformers")
    found, expected = load_model(tmp_path / "back"), load_model(dense)
    assert found.config.model_type == becomes
    assert relative_error(found(TOKENS).logits, expected(TOKENS).logits) < 1e-5
    convert_checkpoint(tmp_path / "back", tmp_path / "again")


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("mistral", {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", {"original_max_position_embeddings": 64, **rope("yarn", factor=4.0)}),
    ],
)
def test_keys_that_transformers_heeds_outside_the_config_class(tmp_path, kind, keys):
    file = save_model(theirs := tmp_path / "theirs", kind, head_dim=16) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    convert_checkpoint(theirs, tmp_path / "dense")
    upcycle_checkpoint(theirs, tmp_path / "moe", {"num_experts": 4, "top_k": 2})
    expected = load_model(theirs)(TOKENS).logits
    for name in ("dense", "moe"):
        convert_checkpoint(tmp_path / name, back := tmp_path / f"{name} back", "transformers")
        assert relative_error(load_model(back)(TOKENS).logits, expected) < 1e-5


@pytest.mark.filterwarnings("ignore:moe-layers. the layers of multi-token prediction")
@pytest.mark.parametrize(
    ("recipe", "becomes"),
    [("megatron_deepseek_v3", "deepseek_v3"), ("megatron_deepseek_16b", "glm4_moe")],
)
def test_a_bundled_recipes_model_is_exported_with_its_tokenizer(
    one_rank, tmp_path, recipe, becomes
):
    run, export = tmp_path / "run", tmp_path / "export"
    words = [
        "--shrink",
        "train.steps=2",
        "train.precision=fp32",
        "moe.num_experts=32",
        f"out={run}",
    ]
    one_rank.run_printed(prepared_command(recipe, *words))
    command("convert", run, export, "--to=transformers")
    (expected,) = one_rank.of("support.decoding").logits(run, TOKENS)
    assert relative_error(load_model(export)(TOKENS).logits, expected) < 1e-5
    config = transformers.AutoConfig.from_pretrained(export)
    assert (config.model_type, config.eos_token_id) == (becomes, 0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    assert tokenizer("é a").input_ids == [*"é a".encode()]
    assert tokenizer.decode([*"é a".encode()]) == "é a"


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", rope("dynamic", factor=2.0), "rope_type='dynamic'"),
        ("llama", rope("llama3", factor=8.0, **LLAMA3 | {"high_freq_factor": 2.0}), "high_freq"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv=8.0"),
        ("qwen3_moe", EXPERTS | {"attention_bias": True}, "attention_bias=True"),
        ("deepseek_v3", LATENT | {"rope_interleave": False}, "rope_interleave=False"),
        ("deepseek_v3", LATENT | {"rms_norm_eps": 1e-5}, "rms_norm_eps=1e-05"),
    ],
)
def test_what_megatron_lacks_is_refused_by_name(tmp_path, kind, options, message):
    with pytest.raises(ValueError, match=message):
        convert_checkpoint(save_model(tmp_path / "theirs", kind, **options), tmp_path / "ours")


def test_yarn_under_the_stock_scripts_names_is_not_taken_for_unscaled():
    settings = {"position_embedding_type": "yarn", "rotary_scaling_factor": 32.0}
    with pytest.raises(ValueError, match="position_embedding_type='yarn'"):
        complete_settings(Weights("megatron", {}, settings))
