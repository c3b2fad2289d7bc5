"""transformers' models through Megatron and back, and upcycling."""

import json
import shlex
import shutil

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from moe_layers import (
    average_checkpoints,
    convert_checkpoint,
    inspect_checkpoint,
    upcycle_checkpoint,
)
from moe_layers.convert.finding import find
from moe_layers.monitoring.metrics import read_metrics
from moe_recipes.cli import main
from support.commands import prepared_command
from support.megatron_flags import SPEC
from support.oracle import assert_same_bits, relative_error
from support.processes import FIXTURES

SIZES = {
    "vocab_size": 130, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8192,
    "bos_token_id": 7, "eos_token_id": [8, 9], "pad_token_id": 3, "router_aux_loss_coef": 0.03,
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
    model = transformers.AutoModelForCausalLM.from_config(
        CONFIGS[name], experts_implementation="eager"
    )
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
        found = one_rank.logits(layer, TOKENS)[0]
        assert relative_error(found[..., :130], logits_of(theirs)) < 1e-5
        assert (found[..., 130:] == -torch.inf).all()
    convert_checkpoint(ours, tmp_path / "merged.safetensors")
    convert_checkpoint(tmp_path / "merged.safetensors", back, "transformers")
    found = transformers.AutoModelForCausalLM.from_pretrained(back)
    assert_same_bits(found.state_dict(), model.state_dict())
    assert torch.equal(logits_of(back), logits_of(theirs))


def loss_in_transformers(model, tokens, labels):
    """The language model's loss, and the balance loss with its weight."""
    out = model(tokens, output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(out.logits.flatten(0, 1), labels.flatten())
    return loss, model.config.router_aux_loss_coef * out.aux_loss


@pytest.mark.parametrize("name", CONFIGS)
def test_the_printed_flags_give_transformers_loss(one_rank, two_ranks, tiny, tmp_path, name):
    model = saved_by_transformers(name, tmp_path / "theirs")
    words = convert_checkpoint(tmp_path / "theirs", tmp_path / "ours")
    flags = f"{run_flags(tiny)} {' '.join(words)} --load {tmp_path / 'ours'}"
    ((tokens, labels, found),) = one_rank.loss_of_next_step(flags)
    loss, balance = loss_in_transformers(model, tokens, labels)
    assert found == pytest.approx(loss.item(), rel=1e-5)
    split = two_ranks.train(f"{flags} --tensor-model-parallel-size 2 --sequence-parallel", 1)[0][0]
    assert split["loss"] == pytest.approx(loss.item(), rel=1e-5)
    if name == "qwen3":  # it has one MoE layer, so transformers' pooling of layers changes nothing
        (loss + balance).backward()
        router = model.model.layers[1].mlp.gate.weight.grad
        gradients = one_rank.first_gradients(flags)[0]
        assert relative_error(gradients["decoder.layers.1.mlp.moe.router.weight"], router) < 2e-5
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        assert split["grad_norm"] == pytest.approx(norm.item(), rel=2e-5)


def test_the_balance_loss_of_several_layers_weighs_as_in_transformers(one_rank, tiny, tmp_path):
    model = saved_by_transformers("mixtral", tmp_path / "theirs")
    for layer in model.model.layers:  # even scores, at which pooling the layers changes nothing
        layer.mlp.gate.weight.data.zero_()
    model.save_pretrained(tmp_path / "theirs")
    words = convert_checkpoint(tmp_path / "theirs", tmp_path / "ours")
    flags = f"{run_flags(tiny)} {' '.join(words)} --load {tmp_path / 'ours'}"
    weight = float(words[words.index("--moe-aux-loss-coeff") + 1])
    summed = weight * 2 * one_rank.train(flags, 1)[0][0]["balance_loss"]
    assert summed == pytest.approx(loss_in_transformers(model, TOKENS, TOKENS)[1].item(), rel=1e-5)


def add_tokenizer(folder):
    letters = {letter: number for number, letter in enumerate(map(chr, range(130)))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="\1"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="\10", chat_template="{{ messages[0].content }}!"
    ).save_pretrained(folder)
    transformers.GenerationConfig(do_sample=True, temperature=0.6).save_pretrained(folder)


def serving_files(folder):
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    del files["model.safetensors"]
    return files | {"config.json": json.loads(files["config.json"])}


def test_a_recipe_starts_at_transformers_loss_and_comes_back_to_serve(one_rank, tmp_path, capsys):
    theirs, ours, run, back = (tmp_path / name for name in ("theirs", "ours", "run", "back"))
    model = saved_by_transformers("qwen3", theirs)
    add_tokenizer(theirs)
    assert main(["convert", str(theirs), str(ours)]) == 0
    keys = shlex.split(capsys.readouterr().err.partition("keys for it: ")[2])
    (text := tmp_path / "text.txt").write_text("each token goes to two of four experts\n" * 99)
    keys += [f"out={run}", f"data.text={text}", f"data.tokenizer={theirs}", "train.steps=2"]
    printed = prepared_command("megatron_gpt_tiny", *keys, "data.sequence_length=16")
    flags = " ".join(shlex.split(printed)[3:])
    ((tokens, labels, _),) = one_rank.loss_of_next_step(flags)
    one_rank.run_printed(f"{printed} --stop-after 1")
    expected = loss_in_transformers(model, tokens, labels)[0].item()
    assert read_metrics(run / "metrics.jsonl")[0][0]["loss"] == pytest.approx(expected, rel=1e-5)
    (layer,), (converted,) = (inspect_checkpoint(one).layers.values() for one in (run, ours))
    assert layer == converted

    moved = theirs.rename(tmp_path / "moved")  # the run needs neither any more
    ours.rename(tmp_path / "moved too")
    one_rank.run_printed(printed)
    convert_checkpoint(run, back, "transformers")
    assert serving_files(back) == serving_files(moved)
    assert relative_error(logits_of(back), one_rank.logits(flags, TOKENS)[0][..., :130]) < 1e-5
    assert not torch.equal(logits_of(back), logits_of(moved))
    convert_checkpoint(run, back, "transformers", overwrite=True)


def test_a_stock_scripts_checkpoints_carry_the_source_too(one_rank, tiny, tmp_path):
    theirs, ours, run, back = (tmp_path / name for name in ("theirs", "ours", "run", "back"))
    saved_by_transformers("mixtral", theirs)
    add_tokenizer(theirs)
    flags = f"{run_flags(tiny)} {' '.join(convert_checkpoint(theirs, ours))} --load {ours}"
    one_rank.save_with_args(f"{flags} --max-position-embeddings 16", run)
    convert_checkpoint(run, back, "transformers")
    assert serving_files(back) == serving_files(theirs)
    (refusal,) = one_rank.refusal(f"{flags} --vocab-size 128")
    assert "use --vocab-size 130 (in a recipe, model.vocab_size)" in refusal


def test_a_run_of_version_0_1_keeps_its_padding_rows_in_the_softmax(one_rank, tiny, tmp_path):
    source = FIXTURES / "megatron_padded_format_1"
    expected = json.loads((FIXTURES / "megatron_padded_format_1_results.json").read_text())
    flags = f"{tiny} {SPEC} --vocab-size 130 --num-layers 1 --num-experts 2"
    resumed = f"{flags} --save {shutil.copytree(source, tmp_path / 'run')}"
    records = one_rank.train(resumed, 1, save=True)[0] + one_rank.train(resumed, 2)[0]
    assert [record["loss"] for record in records] == pytest.approx(expected, rel=1e-5)
    assert "--padded-vocab-size 256" in " ".join(inspect_checkpoint(source).flags)
    assert (one_rank.logits(f"{flags} --load {source}", TOKENS)[0][..., 130:] == -torch.inf).all()


@pytest.mark.parametrize(
    "more",
    [
        "--moe-preset qwen3 --num-experts 8 --hidden-dropout 0.2 --moe-z-loss-coeff 0.01 "
        "--moe-experts-per-layer 8,10 --sparse-attention bigbird --sparse-attention-seed 3",
        "--moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 0.1 0.2 "
        "--moe-input-jitter-eps 0.1 --moe-router-score-function sigmoid --vocab-size 130",
    ],
    ids=["preset", "losses"],
)
def test_inspect_gives_a_runs_own_flags(one_rank, tiny, tmp_path, more):
    common = f"{run_flags(tiny)} --lr 0.01 --load {tmp_path}"
    own = f"{tiny} {run_flags(tiny)} --lr 0.01 {SPEC} {more}"
    one_rank.train(f"{own} --save {tmp_path}", 1, save=True)
    printed = f"{common} {' '.join(inspect_checkpoint(tmp_path).flags)}"
    (found,), (expected,) = (one_rank.train(one, 2) for one in (printed, f"{own} {common}"))
    assert found == expected


def test_the_mean_of_a_runs_checkpoints_loads(one_rank, tiny, tmp_path):
    flags = f"{tiny} {SPEC} --sparse-attention bigbird --moe-routing-balancing-bias true"
    for dropout in (0, 0.1):
        one_rank.train(f"{flags} --moe-dropout {dropout} --save {tmp_path / 'run'}", 1, save=True)
    steps = sorted((tmp_path / "run").glob("iter_*"))
    words = average_checkpoints(steps, tmp_path / "mean")
    first, last, mean = (
        {key: tensor.read() for key, tensor in format.read(path, None).tensors.items()}
        for format, path in map(find, (*steps, tmp_path / "mean"))
    )
    assert mean["decoder.layers.0.mlp.router.expert_bias"].any()
    floats = [key for key in last if last[key].is_floating_point() and "layout" not in key]
    assert_same_bits(mean, last | {key: (first[key] + last[key]) / 2 for key in floats})
    loading = f"{run_flags(tiny)} {' '.join(words)} --load {tmp_path / 'mean'}"
    weights = one_rank.describe(loading)[0]["weights"]
    key = "embedding.word_embeddings.weight"
    assert torch.equal(weights[f"module.{key}"], mean[key])
    one_rank.train(f"{flags} --num-attention-heads 2 --save {tmp_path / 'other'}", 1, save=True)
    with pytest.raises(ValueError, match="num_attention_heads is 2 and 4"):
        average_checkpoints([steps[1], tmp_path / "other"], tmp_path / "wrong")


@pytest.mark.parametrize(
    "more",
    [
        SPEC,
        "--qk-layernorm --moe-layer-freq 2 --moe-router-pre-softmax",
        "--moe-router-score-function sigmoid --moe-shared-expert-intermediate-size 12",
    ],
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
        (f"{LLAMA_LIKE} --moe-routing-score cosine", "routing.score='cosine'"),
        (f"{LLAMA_LIKE} --moe-routing-score sigmoid --moe-layer-freq [1,0]", "moe_layer_freq="),
        (f"{LLAMA_LIKE} --sparse-attention window --window-size 3,0", "--sparse-attention"),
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
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "rope_type='yarn' has no factor"),
        ({"model_type": "gemma"}, {}, "model_type='gemma'"),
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
