"""The bundled recipes, and the ways to list and describe them."""

import json
import tomllib

import jsonschema
import pytest
import yaml

from moe_recipes.recipe.loading import bundled, load
from support.commands import command
from support.processes import ROOT

SCHEMA = ROOT / "recipes/recipe.schema.json"


def test_what_is_made_from_the_keys_is_current():
    assert command("recipes", "--schema") == SCHEMA.read_text(), "run `make reference`"
    assert command("recipes", "--keys") == (ROOT / "docs/keys.md").read_text()


@pytest.mark.parametrize("name", bundled())
def test_a_recipe_is_listed_shown_shipped_and_valid(tmp_path, name):
    assert name in command("recipes").split()
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    assert f"recipes/{name}.yaml" in wheel["targets"]["wheel"]["force-include"]
    for flags in ([], ["--resolved"]):
        (copy := tmp_path / "copy.yaml").write_text(command("recipes", name, *flags))
        assert load(str(copy)) == load(name)
        jsonschema.validate(yaml.safe_load(copy.read_text()), json.loads(SCHEMA.read_text()))
    assert name.endswith("_tiny") or "Never trained by us at full size" in command("recipes", name)


@pytest.mark.parametrize(
    "wrong", ["moe: {topk: 1}", "host: other", "train: {steps: 0}", "train: {lr: fast}", "moe: 8"]
)
def test_the_schema_refuses_what_the_command_does(wrong):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(wrong), json.loads(SCHEMA.read_text()))
