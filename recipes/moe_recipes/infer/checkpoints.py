"""Find the checkpoint that a path stands for, and the host that opens it."""

from pathlib import Path
from typing import NamedTuple

from moe_layers.options import ConfigError
from moe_recipes.hosts import Host, find_host, host_for_format
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.resume import SETTINGS_FILE, recipe_of_run


class HostCheckpoint(NamedTuple):
    """A checkpoint, with what `Host.open_model` wants to know of it."""

    host: Host
    checkpoint: Path
    data: Path | None = None  # the prepared corpus, if the checkpoint lies in a run's folder
    recipe: Recipe | None = None  # the run's settings, if the run itself was named


def locate(name: str | Path) -> HostCheckpoint:
    """Return what `name` stands for: a run's `out`, a folder of checkpoints, or one checkpoint.

    A run names its host. Any other checkpoint goes to the host that declares its format.
    """
    if (expand_home(str(name)) / SETTINGS_FILE).is_file():
        recipe = recipe_of_run(str(name))
        if not any(recipe.checkpoints.glob("*")):
            raise ConfigError(f"{name} has no checkpoint: wait for its first save, or train it")
        host = find_host(recipe.host)
        return HostCheckpoint(host, host.latest_checkpoint(recipe), _data_of(recipe.folder), recipe)
    from moe_layers.convert.finding import find  # it loads torch

    format, path = find(name)
    if (owner := host_for_format(format.name)) is None:
        raise ConfigError(
            f"{path} is a {format.name} checkpoint: make it one of a host with `moe-layers convert`"
        )
    return HostCheckpoint(owner, path, _data_of(path.resolve().parent.parent))


def _data_of(run: Path) -> Path | None:
    return run / "data" if (run / SETTINGS_FILE).is_file() and (run / "data").is_dir() else None
