"""How a blend may be written, and which keys for pre-training contradict each other."""

import json

import jsonschema
import pytest
import yaml

from moe_layers import ConfigError
from moe_recipes.commands.reference import json_schema
from moe_recipes.recipe.building import from_json, to_json
from moe_recipes.recipe.dumping import as_yaml
from moe_recipes.recipe.loading import load


@pytest.mark.parametrize(
    "written",
    [
        "{web/: 0.7, my books/*.txt: 3e-1}",
        "{web: {text: web/, weight: .7}, my_books: {text: [my books/*.txt], weight: 0.3}}",
        "[{text: web/, weight: 0.7}, {weight: 0.3, text: my books/*.txt}]",
        "[0.7, web/, 0.3, my books/*.txt]",
        "0.7 web/ 0.3 'my books/*.txt'",
    ],
)
def test_each_form_gives_the_same_corpora(tmp_path, written):
    (file := tmp_path / "a.yaml").write_text(
        f"extends: megatron_gpt_tiny\ndata:\n  blend: {written}\n"
    )
    jsonschema.validate(yaml.safe_load(file.read_text()), json.loads(json_schema()))
    recipe = load(str(file))
    found = [(one.name, one.weight, one.recipe.data.text) for one in recipe.corpora]
    assert found == [("web", 0.7, "web/"), ("my_books", 0.3, "my books/*.txt")]
    assert recipe == load("megatron_gpt_tiny", [f"data.blend={written}"])
    file.write_text(as_yaml(recipe))
    assert recipe == load(str(file)) == from_json(to_json(recipe))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.blend=[a, b, c]"], "needs a weight for each"),
        (["data.blend={a: 0}"], "the weight of a is '0'"),
        (["data.blend={a: nan}"], "use a number above 0"),
        (["data.blend={a: 70%}"], "use a number above 0"),
        (["data.blend={a: 1, a: 2}"], "a is given twice"),
        (["data.blend=[]"], "must have 1 to"),
        (["data.blend={a: {txt: b, weight: 1}}"], "did you mean text"),
        (["data.blend={a: {text: b, binarized: c, weight: 1}}"], "either text or binarized"),
        (["data.blend={../a: {text: b, weight: 1}}"], "is no name"),
        (["data.blend={a: 1}", "data.text=b"], "data.text and data.blend are both given"),
        (["data.blend={a: 1}", "model.encoder_layers=1"], "is for language models"),
        (["data.mask_documents=true", "data.end_of_document=none"], "set one to null"),
        (["train.schedule=constant", "train.min_lr=0"], "no effect"),
        (["train.min_lr=1"], "is above train.lr"),
        (["train.decay_steps=5"], "train.schedule=wsd"),
        (["train.schedule=wsd", "train.decay_steps=95"], "do not fit"),
        (["train.schedule=inverse_sqrt", "train.warmup_steps=0"], "above 0"),
        (["train.wandb=a/b/c"], "ENTITY/PROJECT"),
    ],
)
def test_what_is_wrong_is_named(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load("megatron_gpt_tiny", overrides)


def test_wandb_can_be_switched_on_and_off():
    found = [load("fairseq_lm_tiny", [f"train.wandb={x}"]).train.wandb for x in ("true", "False")]
    assert found == ["moe-layers", None]
