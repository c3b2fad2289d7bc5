"""What a resume must find: the settings in `OUT/run.json`, and a whole checkpoint."""

import json
from pathlib import Path
from typing import Any

from moe_layers.monitoring.metrics import replace_text
from moe_layers.options import ALLOW_VARIABLE, ConfigError, allowed_changes
from moe_recipes.data.prepared import VERSION, describe
from moe_recipes.recipe import schema
from moe_recipes.recipe.building import from_json_values
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import KEYS, Recipe

SETTINGS_FILE = "run.json"
_DATA = "data.text"  # holds the checksum of the tokens, wherever they came from
_DATA_VERSION = "data_version"


def _settings(recipe: Recipe, fingerprint: str | None) -> dict[str, Any]:
    values = schema.values_of(recipe)
    fixed = {key: value for key, value in values.items() if KEYS[key].rule.affects != "speed"}
    if fingerprint:
        fixed[_DATA] = f"a text with checksum {fingerprint}"
    as_stored: dict[str, Any] = json.loads(json.dumps(fixed))
    return as_stored


def save_settings(recipe: Recipe, fingerprint: str, version: int = VERSION) -> None:
    """Store the keys that a resume must keep, and the `fingerprint` and `version` of the data."""
    settings = _settings(recipe, fingerprint) | {_DATA_VERSION: version}
    replace_text(recipe.folder / SETTINGS_FILE, json.dumps(settings, indent=2) + "\n")


def data_version(recipe: Recipe) -> int:
    """Return the `prepared.VERSION` with which the run began; the newest, until it has saved."""
    if not any(recipe.checkpoints.glob("*")):
        return VERSION
    if (path := recipe.folder / SETTINGS_FILE).exists():
        return int(_read(path).get(_DATA_VERSION, 1))
    return made.version if (made := describe(recipe.prepared)).fingerprint else VERSION


def verify_checkpoint(checkpoint: str | Path) -> None:
    """Compare every byte of a checkpoint with its checksum. An error names the newest whole one.

    Args:
        checkpoint: one in a registered format, or a folder of them, which stands for its latest.
    """
    from moe_layers.convert import finding  # it loads torch

    format, path = finding.latest_in(Path(checkpoint)) or finding.find(checkpoint)
    with finding.explaining_damage(format, path, checksums=True):
        if verify := format.read(path, None).verify:
            verify()


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text()))
    except (ValueError, TypeError):
        raise ConfigError(
            f"{path} is damaged: delete it, and run the same `moe-layers train` again"
        ) from None


def recipe_of_run(out: str) -> Recipe:
    """Return the stored recipe of the run in `out`. Keys that may change have their defaults."""
    path = expand_home(out) / SETTINGS_FILE
    if not path.is_file():
        raise ConfigError(f"{out} holds no {SETTINGS_FILE}: give the `out` of a `moe-layers train`")
    values = {key: value for key, value in _read(path).items() if key not in (_DATA, _DATA_VERSION)}
    return from_json_values(values | {"out": out})


def run_of(checkpoint: Path) -> Path | None:
    """Return the `out` of the run that `checkpoint` lies in, or None."""
    folder = checkpoint.resolve().parent
    is_inside = folder.name == "checkpoints" and (folder.parent / SETTINGS_FILE).is_file()
    return folder.parent if is_inside else None


def refuse_changes(recipe: Recipe, fingerprint: str | None = None) -> None:
    """Refuse to resume with other settings, or with other data if its `fingerprint` is given."""
    path = recipe.folder / SETTINGS_FILE
    if not path.exists() or not any(recipe.checkpoints.glob("*")):
        return
    saved, allowed, changes = _read(path), allowed_changes(), []
    if recipe.data.blend and schema.BLEND in allowed:
        allowed.add(_DATA)
    for key, value in _settings(recipe, fingerprint).items():
        # A key may be newer than the run. The checkpoint's own stamp covers the layers' keys.
        absent = value if key.startswith(("moe.", "attention.")) else KEYS[key].default
        if (before := saved.get(key, absent)) != value and key.removeprefix("moe.") not in allowed:
            name = "the data" if key == _DATA else key
            changes.append(f"  {name} is {value!r} now and was {before!r}")
            if key == _DATA and recipe.data.blend:
                changes.append(
                    f"  (the weights, order or tokens of the corpora of {schema.BLEND} differ; "
                    f"{ALLOW_VARIABLE}={schema.BLEND} allows that)"
                )
            elif key == _DATA:
                changes.append("  (that is of the tokens: the corpus or data.tokenizer differs)")
    if changes:
        raise ConfigError(
            "\n".join([f"{recipe.out} holds a run with other settings:", *changes])
            + "\nUse its settings to resume it, or another `out` to start anew."
        )
