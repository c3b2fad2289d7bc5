"""The models' own attention, against eager."""

import pytest
import torch
from transformers import AutoConfig, AutoModel

from moe_layers import ConfigError
from support.transformers_models import assert_same, output_and_gradients, stirred, tiny, tokens

MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 21},
    "gpt_oss": {"sliding_window": 21},
    "gemma2": {"sliding_window": 21, "attn_logit_softcapping": 0.1, "query_pre_attn_scalar": 3},
    "llama4_text": {"attention_chunk_size": 32, "intermediate_size_mlp": 16, "moe_layers": []},
}
PADDED = torch.ones(2, 90, dtype=torch.long)
PADDED[0, :23] = PADDED[1, 80:] = PADDED[1, 40:43] = 0
PACKED = torch.cat([torch.arange(length) for length in (37, 1, 52, 70, 20)]).view(2, 90)
INPUTS = {"plain": {}, "padded": {"attention_mask": PADDED}, "packed": {"position_ids": PACKED}}


def pair(name):
    return [tiny(name, kind, "eager", **MODELS[name]) for kind in ("moe_layers", "eager")]


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(name, inputs):
    assert_same(*(output_and_gradients(one, tokens(), **INPUTS[inputs]) for one in pair(name)))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["mistral", "gpt_oss"])
def test_generating_past_the_window_with_padding(name, cache):
    found, expected = (
        model.eval().generate(
            tokens()[:, 20:37], attention_mask=PADDED[:, 20:37], max_new_tokens=9,
            cache_implementation=cache, output_logits=True, return_dict_in_generate=True,
        )
        for model in pair(name)
    )  # fmt: skip
    assert_same(dict(enumerate(found.logits)), dict(enumerate(expected.logits)))


def test_the_bounds_of_flash_attention_part_documents():
    ours, eager = pair("llama")
    bounds, ids = torch.tensor([0, 37, 38, 90]), tokens(1)
    found = ours(ids, position_ids=PACKED[:1], cu_seq_lens_q=bounds, use_cache=True).logits
    assert_same({0: found}, {0: eager(ids, position_ids=PACKED[:1], use_cache=False).logits})


def test_the_bounds_of_flash_attention_hold_beside_a_whole_mask():
    model, ids = tiny("llama"), tokens(1)
    mask, bounds = torch.ones(1, 1, 90, 90).tril().bool(), torch.tensor([0, 30, 90])
    found = model(ids, attention_mask=mask, cu_seq_lens_q=bounds).logits[:, 30:]
    assert_same({"logits": found}, {"logits": model(ids[:, 30:]).logits})


def test_a_mask_of_ones_own():
    allowed = (torch.rand(2, 1, 90, 90) < 0.5) | torch.eye(90, dtype=torch.bool)
    added = torch.where(allowed, 0, torch.finfo(torch.float32).min)
    ours, eager = pair("llama")
    expected = output_and_gradients(eager, tokens(), attention_mask=added)
    for mask in (allowed, added):
        assert_same(output_and_gradients(ours, tokens(), attention_mask=mask), expected)


@pytest.mark.parametrize("name", ["bart", "modernbert"])
def test_encoders_and_cross_attention(name):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
    sizes |= {"local_attention": 10, "num_attention_heads": 4, "decoder_layers": 1}
    inputs = {"attention_mask": PADDED[:, :50]}
    if name == "bart":  # with more queries than keys
        inputs["decoder_input_ids"] = tokens()
    model = stirred(AutoModel.from_config(AutoConfig.for_model(name, **sizes))).eval()
    results = []
    for kind in ("moe_layers", "eager"):
        model.set_attn_implementation(kind)
        results.append({0: model(tokens(length=50), **inputs)[0][:, 23:40]})
    assert_same(*results)


def test_dropout_acts_in_training_alone():
    model = tiny("llama", attention_dropout=0.5)
    assert not torch.equal(model(tokens()).logits, model(tokens()).logits)
    assert torch.equal(model.eval()(tokens()).logits, tiny("llama")(tokens()).logits)


def test_a_model_with_attention_code_of_its_own_is_refused():
    with pytest.raises(ConfigError, match="computes with its attention mask"):
        tiny("mpt")(tokens())


def test_the_weights_cannot_be_returned():
    with pytest.raises(ConfigError, match="output_attentions"):
        tiny("llama")(tokens(), output_attentions=True)
