import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed import DistributedConfig
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from moe_layers import ConfigError
from moe_transformers import set_attention_layout
from support.transformers_models import (
    INDEXER,
    assert_same,
    output_and_gradients,
    tiny,
    tiny_architecture,
    tokens,
    with_layout,
)

LAYOUTS = {
    "window": {"mode": "window", "size": 20, "first_tokens": 3},
    "bigbird": {"mode": "bigbird", "different_layout_per_head": True, "layers": [1]},
    "mean_key": {"mode": "topk", "block": 16, "num_blocks": 4},
    "indexer": INDEXER | {"indexer_pool": 2},
}
each_layout = pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)
load = AutoModelForCausalLM.from_pretrained


def logits(model, ids=None, **inputs):
    with torch.no_grad():
        return {"logits": model.eval()(tokens() if ids is None else ids, **inputs).logits}


def eager_under(allowed):
    model = tiny("llama", "eager", num_hidden_layers=1)
    mask = torch.where(allowed & torch.ones(90, 90).tril().bool(), 0, -1e30)
    return output_and_gradients(model, tokens(), attention_mask=mask.expand(2, -1, -1, -1))


def test_a_window_equals_eager_under_its_mask():
    model, at = with_layout(LAYOUTS["window"], num_hidden_layers=1), torch.arange(90)
    allowed = (at[:, None] - at < 20) | (at < 3)
    assert_same(output_and_gradients(model, tokens()), eager_under(allowed[None, None]))


def test_fixed_blocks_equal_eager_under_their_mask():
    model = with_layout(LAYOUTS["bigbird"] | {"layers": [0]}, num_hidden_layers=1)
    blocks = torch.arange(90) // 16
    allowed = model.model.layers[0].self_attn.sparse.layout[:, blocks][:, :, blocks]
    assert_same(output_and_gradients(model, tokens()), eager_under(allowed[None]))


def test_an_indexer_reads_the_attentions_input_under_the_models_rope():
    model = with_layout(INDEXER, num_hidden_layers=1).eval()
    layer, blocks = model.model.layers[0], torch.arange(90) // 16
    x = layer.input_layernorm(model.model.embed_tokens(tokens()))
    index = layer.self_attn.indexer(x)
    angles = model.model.rotary_emb(x, torch.arange(90)[None])
    queries, keys = apply_rotary_pos_emb(index.queries, index.keys, *angles)
    scores = torch.nn.functional.max_pool1d((queries @ keys.mT).flatten(0, 1), 16, ceil_mode=True)
    behind = blocks[:, None] - torch.arange(6)
    scores = scores.masked_fill((behind < 2) | (torch.arange(6) == 0), torch.inf)
    best = scores.masked_fill(behind < 0, -torch.inf).topk(4).indices
    allowed = (best[..., None] == blocks).any(2).view(2, 2, 90, 90).repeat_interleave(2, 1)
    assert_same(output_and_gradients(model, tokens()), eager_under(allowed))


@each_layout
def test_a_layout_starts_anew_after_padding_and_in_each_document(options):
    model, ids = with_layout(options), tokens(1, 120)
    alone = logits(model, ids[:, 21:])
    assert not torch.allclose(alone["logits"], logits(tiny("llama"), ids[:, 21:])["logits"])
    positions = torch.cat([torch.arange(21), torch.arange(99)])[None]
    for inputs in ({}, {"attention_mask": (torch.arange(120) >= 21)[None]}):
        found = logits(model, ids, position_ids=positions, use_cache=False, **inputs)
        assert_same({"logits": found["logits"][:, 21:]}, alone)


@each_layout
def test_beam_search_with_a_cache_equals_the_full_passes(options):
    model, mask = with_layout(options).eval(), torch.arange(90) >= torch.tensor([[0], [5]])
    cached, full = (
        model.generate(
            tokens(), attention_mask=mask, max_new_tokens=8, num_beams=3, use_cache=use_cache,
            output_logits=True, return_dict_in_generate=True,
        )
        for use_cache in (True, False)
    )  # fmt: skip
    assert len(cached.beam_indices[0].unique()) > 1
    assert_same(dict(enumerate(cached.logits)), dict(enumerate(full.logits)))


def test_index_keys_follow_a_cache_that_is_copied_cropped_and_reordered():
    model, ids = with_layout(INDEXER).eval(), tokens(length=200)
    with torch.no_grad():
        cache = copy.deepcopy(model(ids[:, :150]).cache)
    cache.crop(-30)
    cache.reorder_cache(torch.tensor([1, 0]))
    expected = {"logits": logits(model, ids.flip(0))["logits"][:, 120:]}
    assert_same(logits(model, ids.flip(0)[:, 120:], cache=cache), expected)
    with pytest.raises(ConfigError, match="StaticCache has no room"):
        model.generate(ids, max_new_tokens=2, cache_implementation="static")
    with pytest.raises(ConfigError, match="no index keys"):
        model(ids[:, :1], cache=tiny("llama")(ids[:, :4]).cache)


@each_layout
def test_it_saves_and_loads(options, tmp_path):
    model = with_layout(options | ({"dense_steps": 3} if "scorer" in options else {}))
    attention = model.model.layers[1].self_attn
    if "scorer" in options:
        attention.indexer.k_weight.data.normal_()
        attention.indexer.set_step(3)
    elif options["mode"] == "bigbird":
        attention.sparse.layout = attention.sparse.layout.flip(0)
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["moe_layers_attention"]
    assert options.items() <= saved.items()
    loaded, info = load(tmp_path, attn_implementation="moe_layers", output_loading_info=True)
    assert not any(info.values())
    assert loaded.state_dict().keys() == model.state_dict().keys()
    for other in (loaded, load(tmp_path), copy.deepcopy(model)):
        assert_same(logits(other), logits(model), 0)


@each_layout
def test_a_dense_checkpoint_loads_under_a_config_with_a_layout(options, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    config.moe_layers_attention = options
    loaded = load(tmp_path, config=config, attn_implementation="moe_layers")
    assert_same(logits(loaded), logits(with_layout(options)), 0)


@each_layout
def test_a_model_from_the_meta_device_is_initialised(options):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(with_layout(options).config)
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(1)
    model.init_weights()
    expected = tiny("llama")
    expected.load_state_dict(model.state_dict(), strict=False)
    set_attention_layout(expected, **options)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_layer_on_the_disk_gets_its_layout(tmp_path):
    places = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    offloading = {"device_map": places, "offload_folder": tmp_path / "disk"}
    model = with_layout(LAYOUTS["bigbird"])
    sparse = model.model.layers[1].self_attn.sparse
    sparse.layout = sparse.layout.flip(0)
    model.save_pretrained(tmp_path)
    assert_same(logits(load(tmp_path, **offloading)), logits(model), 0)
    with pytest.raises(ConfigError, match="saved with a layout of fixed blocks"):
        load(tmp_path, moe_layers_attention={"mode": "window", "layers": [1]}, **offloading)

    tiny("llama").save_pretrained(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    config.moe_layers_attention = INDEXER
    with pytest.raises(ConfigError, match="offloaded projections"):
        load(tmp_path, config=config, attn_implementation="moe_layers", **offloading)
    with pytest.raises(ConfigError, match="offloaded projections"):
        set_attention_layout(load(tmp_path, **offloading), **INDEXER)


def test_a_shorter_grid_becomes_the_corner(tmp_path):
    model = with_layout(LAYOUTS["bigbird"] | {"max_seq_length": 96})
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, moe_layers_attention=LAYOUTS["bigbird"])
    assert loaded.model.layers[1].self_attn.sparse.layout.shape == (4, 16, 16)
    assert_same(logits(loaded), logits(model))


def test_a_checkpoint_that_does_not_fit_its_config_is_refused(tmp_path):
    def load_with(saved, **changes):
        with_layout(saved).save_pretrained(tmp_path)
        return load(tmp_path, moe_layers_attention=saved | changes)

    with pytest.raises(ConfigError, match="at least its max_seq_length"):
        load_with(LAYOUTS["bigbird"], max_seq_length=128)
    with pytest.raises(ConfigError, match="saved with num_blocks=4"):
        load_with(INDEXER, num_blocks=5)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.self_attn.indexer.step"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=r"without model\.layers\.1\.self_attn\.indexer\.step"):
        load(tmp_path)


def test_another_attention_is_refused(tmp_path):
    model = with_layout(LAYOUTS["window"])
    model.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="'sdpa' would ignore"):
        load(tmp_path, attn_implementation="sdpa")
    with pytest.raises(ConfigError, match="pass a 2D attention_mask"):
        model(tokens(), attention_mask=torch.zeros(2, 1, 90, 90))
    model.set_attn_implementation("eager")
    with pytest.raises(ConfigError, match="'eager' would ignore"):
        model(tokens())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"mode": "topk", "num_block": 3}, "no option num_block: .*num_blocks"),
        ("llama", {"mode": "window", "layers": [2]}, "use some of 0 to 1"),
        ("gpt_oss", {"mode": "topk"}, r"layers \[0\] .* use layers=\[1\]"),
        ("mistral", {"mode": "topk"}, "sliding_window=None"),
        ("phi3", INDEXER, "q_proj and k_proj .* Phi3Attention"),
        ("phi", INDEXER, "whole heads, which PhiAttention"),
    ],
)
def test_a_refusal_leaves_the_model_alone(name, options, message):
    model = tiny(name, "eager", "eager")
    before = repr(model), model.config.to_dict()
    with pytest.raises(ConfigError, match=message):
        set_attention_layout(model, **options)
    assert (repr(model), model.config.to_dict()) == before


def test_a_models_own_indexer_and_tensor_parallelism_are_refused():
    with pytest.raises(ConfigError, match="`indexer` for itself"):
        set_attention_layout(tiny_architecture("minimax_m3_vl"), **INDEXER)
    model = tiny("llama")
    model.config.distributed_config = DistributedConfig(tp_size=2)
    with pytest.raises(ConfigError, match="tp_size"):
        set_attention_layout(model, "window")


def test_a_layout_beside_the_models_windows_and_sinks():
    model = with_layout(INDEXER | {"num_blocks": 6, "layers": [1]}, "gpt_oss", sliding_window=21)
    assert_same(logits(model), logits(tiny("gpt_oss", "eager", "eager", sliding_window=21)))
