"""Helpers that turn a recipe into the words of a host's command line."""

from pathlib import Path
from typing import Any

from moe_layers.attention.settings import FLAGS
from moe_layers.options import as_text, flatten
from moe_recipes.recipe.schema import Recipe


def attention_flags(recipe: Recipe) -> dict[str, str]:
    """Return the `--sparse-attention` flags of `recipe`, which are the same in every host."""
    values = flatten(recipe.attention) if recipe.attention else {}
    return {FLAGS[path]: as_text(value) for path, value in values.items() if value is not None}


def word_for(path: Path) -> str:
    """Return the path as a word that no command can take for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def words(settings: dict[str, Any]) -> list[str]:
    """Return `settings` as command-line words. True is a switch; False and None are left out."""
    found = []
    for flag, value in settings.items():
        if value is True:
            found.append(flag)
        elif value is not None and value is not False:
            found += [flag, word_for(value) if isinstance(value, Path) else str(value)]
    return found
