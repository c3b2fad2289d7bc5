"""Ask a host's adapter for the command-line flags that build a model. The core knows none."""

import runpy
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
    for entry in entry_points(group="moe_layers.hosts", name=weights.host):
        package = find_spec(entry.module.partition(".")[0])
        for folder in (package and package.submodule_search_locations) or ():
            if (file := Path(folder, _HOOK)).is_file():
                return list(runpy.run_path(str(file))["model_flags"](weights))
    return []
