"""A run remembers its settings, so that it cannot be resumed as something else."""

import json
from typing import Any

from moe_layers.checkpoint import allowed_changes
from moe_layers.options import ConfigError
from moe_recipes.metrics import replace_text
from moe_recipes.schema import KEYS, Recipe, values_of
from moe_recipes.text import Corpus

_FILE = "run.json"


def _settings(recipe: Recipe, corpus: Corpus) -> dict[str, Any]:
    fixed = {
        key: value for key, value in values_of(recipe).items() if KEYS[key].rule.affects != "speed"
    }
    fixed["data.text"] = f"a text with checksum {corpus.fingerprint}"
    as_stored: dict[str, Any] = json.loads(json.dumps(fixed))
    return as_stored


def remember(recipe: Recipe, corpus: Corpus) -> None:
    replace_text(recipe.folder / _FILE, json.dumps(_settings(recipe, corpus), indent=2) + "\n")


def refuse_changes(recipe: Recipe, corpus: Corpus) -> None:
    path = recipe.folder / _FILE
    if not path.exists() or not any(recipe.checkpoints.glob("*")):
        return
    try:
        saved = json.loads(path.read_text())
    except ValueError:
        raise ConfigError(f"{path} is damaged: delete it to resume without this check") from None
    allowed = allowed_changes()
    # A key that is newer than the run is not in `saved`; the checkpoint's own stamp covers those.
    changes = [
        f"  {key} is {value!r} now and was {saved[key]!r}"
        for key, value in _settings(recipe, corpus).items()
        if saved.get(key, value) != value and key.removeprefix("moe.") not in allowed
    ]
    if changes:
        raise ConfigError(
            "\n".join([f"{recipe.out} holds a run with other settings:", *changes])
            + "\nUse its settings to resume it, or another `out` to start anew."
        )
