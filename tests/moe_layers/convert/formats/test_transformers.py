"""A folder that transformers loads converts, however it was saved. transformers is the oracle."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from moe_layers import convert_checkpoint, inspect_checkpoint
from moe_layers.convert.formats.transformers.families import FAMILIES
from support.oracle import assert_same_bits

SIZES = {
    "vocab_size": 30, "hidden_size": 64, "intermediate_size": 12, "num_hidden_layers": 2,
    "initializer_range": 0.3,
}  # fmt: skip
TOKENS = torch.arange(24).view(2, 12)
HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"


def new_model(kind, **options):
    own = {"moe_intermediate_size": 6, "num_experts": 8} if kind == "qwen3_moe" else {}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **own, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def edit_config(folder, drop=(), **values):
    config = json.loads((folder / "config.json").read_text()) | values
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - drop}))


def edit_tensors(folder, change):
    tensors = {key: one.clone() for key, one in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def omitted_defaults(model, folder):
    kept = {*SIZES, "model_type", "moe_intermediate_size", "num_experts", "num_local_experts"}
    edit_config(folder, json.loads((folder / "config.json").read_text()).keys() - kept)


def version_4(model, folder):
    old = {"rope_theta": 50.0, "rope_scaling": None, "torch_dtype": "float32", "num_experts": 8}
    edit_config(folder, {"rope_parameters", "dtype", "num_local_experts"}, **old)
    frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(1)}
    edit_tensors(folder, lambda tensors: tensors | frequencies)


def fused(model, folder):
    edit_tensors(folder, lambda _: model.state_dict())


def apart_under_mlp(model, folder):
    edit_tensors(folder, lambda old: {k.replace("block_sparse_moe", "mlp"): old[k] for k in old})


def tied_in_one_bin(model, folder):
    edit_config(folder, tie_word_embeddings=True)
    state = model.state_dict()
    torch.save(state | {HEAD: state[TABLE]}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def tied_as_the_head(model, folder):
    edit_config(folder, tie_word_embeddings=True)
    edit_tensors(folder, lambda old: {key: old[key] for key in old if key != TABLE})


def said_to_be_tied(model, folder):
    edit_config(folder, tie_word_embeddings=True)


def tied_without_a_head(model, folder):
    model.model.save_pretrained(folder)
    edit_config(folder, tie_word_embeddings=True)


def sharded_bin(model, folder):
    state, names = load_file(folder / "model.safetensors"), ("a.bin", "b.bin")
    places = {key: names[number % 2] for number, key in enumerate(state)}
    for name in names:
        torch.save({key: state[key] for key in state if places[key] == name}, folder / name)
    index = {"metadata": {}, "weight_map": places}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    (folder / "model.safetensors").unlink()


def cache_snapshot(model, folder):
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="50kB")
    (blobs := folder.with_name("blobs")).mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../blobs/{number}")


def beside_other_files(model, folder):
    stale = {"metadata": {}, "weight_map": {TABLE: "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    (folder / "global_step5").mkdir()
    for name in ("metadata.json", "manifest.json", "latest", "checkpoint_last.pt"):
        (folder / name).write_text("global_step5")


def named_weights(model, folder):
    (folder / "model.safetensors").rename(folder / "final.safetensors")
    edit_config(folder, transformers_weights="final.safetensors", hidden_act="swish")


def bf16_with_fp32_norms(model, folder):
    edit_tensors(folder, lambda old: {k: old[k] if "norm" in k else old[k].bfloat16() for k in old})
    edit_config(folder, dtype="bfloat16")


WAYS = [
    ("mixtral", omitted_defaults), ("qwen3_moe", omitted_defaults), ("mixtral", version_4),
    ("qwen3_moe", version_4), ("mixtral", fused), ("qwen3_moe", fused),
    ("mixtral", apart_under_mlp), ("qwen3_moe", tied_in_one_bin), ("mixtral", tied_as_the_head),
    ("mixtral", said_to_be_tied), ("qwen3_moe", tied_without_a_head), ("mixtral", sharded_bin),
    ("qwen3_moe", cache_snapshot), ("mixtral", beside_other_files), ("mixtral", named_weights),
    ("mixtral", bf16_with_fp32_norms),
]  # fmt: skip


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


@pytest.mark.parametrize(("kind", "save"), WAYS, ids=lambda one: getattr(one, "__name__", one))
def test_every_way_of_saving_converts(tmp_path, kind, save):
    theirs, ours, back = (tmp_path / name for name in ("theirs", "ours", "back"))
    (model := new_model(kind)).save_pretrained(theirs)
    save(model, theirs)
    flags = convert_checkpoint(theirs, ours)
    convert_checkpoint(ours, back, "transformers")
    expected, found = loaded(theirs), loaded(back)
    assert_same_bits(found.state_dict(), expected.state_dict())
    assert torch.equal(found(TOKENS).logits, expected(TOKENS).logits)
    # The way back reuses the source's config, so only the flags show how it was understood.
    config, value_of = expected.config, dict(zip(flags, [*flags[1:], None], strict=True))
    assert float(value_of.get("--rotary-base", 1e4)) == config.rope_parameters["rope_theta"]
    assert float(value_of.get("--norm-epsilon", 1e-5)) == config.rms_norm_eps
    assert int(value_of["--num-query-groups"]) == config.num_key_value_heads
    tied = expected.lm_head.weight is expected.model.embed_tokens.weight
    assert ("--untie-embeddings-and-output-weights" not in flags) == tied


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_defaults_are_those_of_transformers(kind):
    config = transformers.AutoConfig.for_model(kind)
    theirs = config.rope_parameters
    ours = FAMILIES[kind].defaults
    assert ours == {name: theirs.get(name, getattr(type(config), name, None)) for name in ours}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_edited_config_with_dropout_and_jitter(tmp_path, encoding):
    model = new_model("mixtral", attention_dropout=0.25, router_jitter_noise=0.02)
    model.save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert (
        "--hidden-dropout 0.0 --attention-dropout 0.25 --moe-aux-loss-coeff 0.001 "
        "--moe-input-jitter-eps 0.02"
    ) in " ".join(inspect_checkpoint(tmp_path).flags)


def test_nothing_beside_the_weights_is_lost_without_a_word(tmp_path):
    theirs, back = tmp_path / "theirs", tmp_path / "back"
    new_model("mixtral").save_pretrained(theirs)
    convert_checkpoint(theirs, back, "transformers")
    (back / "tokenizer.model").write_text("the user's own")
    with pytest.raises(ValueError, match=r"other things, such as tokenizer\.model"):
        convert_checkpoint(theirs, back, "transformers", overwrite=True)
    assert (back / "tokenizer.model").exists()
    (theirs / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="PEFT adapter"):
        convert_checkpoint(theirs, tmp_path / "ours")
