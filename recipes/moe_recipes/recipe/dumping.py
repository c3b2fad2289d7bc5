"""Write a recipe as YAML."""

import functools
import json
from typing import Any

import yaml

from moe_recipes.recipe.schema import BLEND, LISTS, Recipe, default_of, values_of


def as_yaml(recipe: Recipe) -> str:
    """Return a recipe file that extends no other: all keys but those at their plain default."""
    tree: dict[str, Any] = {}
    for key, value in values_of(recipe).items():
        if value is not None and (value != default_of(key) or key == "moe.capacity.factor"):
            *sections, name = key.split(".")
            inner = functools.reduce(lambda at, step: at.setdefault(step, {}), sections, tree)
            value = json.loads(value) if key == BLEND else value
            inner[name] = value.split("\n") if key in LISTS and "\n" in value else value
    tree |= {"host_args": recipe.host_args} if recipe.host_args else {}
    return yaml.safe_dump(json.loads(json.dumps(tree)), sort_keys=False, allow_unicode=True)
