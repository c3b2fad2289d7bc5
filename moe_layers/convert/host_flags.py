"""Ask a host's adapter for the command-line flags that build a model. The core knows none."""

import runpy
from collections.abc import Iterator
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from moe_layers.checkpoint.weights import Weights

_HOOK = "checkpoint/model_flags.py"


def host_flags(weights: Weights) -> list[str]:
    """Call `model_flags(weights)` in the adapter's `checkpoint/model_flags.py`.

    The adapter is the package that registers `weights.host` in the entry point group
    `moe_layers.hosts`. Only that file is run: importing the package would import the framework,
    which takes seconds and which converting does not need.

    Args:
        weights: a model of any host.

    Returns:
        Command-line words. There are none without such an adapter.
    """
    return _ask(weights, "model_flags")


def recipe_keys(weights: Weights) -> list[str]:
    """Call `recipe_keys(weights)` in the same file, if the adapter has it.

    Args:
        weights: a model of any host.

    Returns:
        The words `key=value` with which a recipe builds it, or none.
    """
    return _ask(weights, "recipe_keys")


def model_keys(weights: Weights) -> list[str]:
    """Call `model_keys(weights)` in the same file, if the adapter has it.

    Args:
        weights: a model of any host.

    Returns:
        As `recipe_keys`, and also for a model that has been trained since it was converted.
    """
    return _ask(weights, "model_keys")


def _ask(weights: Weights, name: str) -> list[str]:
    for folder in _adapter_folders(weights.host):
        if (file := Path(folder, _HOOK)).is_file():
            function = runpy.run_path(str(file)).get(name)
            return list(function(weights)) if function else []
    return []


def _adapter_folders(host: str) -> Iterator[str | Path]:
    for entry in entry_points(group="moe_layers.hosts", name=host):
        package = find_spec(entry.module.partition(".")[0])
        yield from (package and package.submodule_search_locations) or ()
    # A checkout that is not installed has no entry points.
    adapters = Path(__file__).parents[2].glob("adapters/*")
    yield from (folder for folder in adapters if folder.name == f"moe_{host}")
