"""Second import paths of the modules that a host from another package may import."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

ALIASES = {
    "moe_recipes.conflicts": "moe_recipes.recipe.conflicts",
    "moe_recipes.exchange_probe": "moe_recipes.check.exchange_probe",
    "moe_recipes.gradients": "moe_layers.monitoring.gradient_dump",
    "moe_recipes.launch": "moe_recipes.run.launch",
    "moe_recipes.loading": "moe_recipes.recipe.loading",
    "moe_recipes.metrics": "moe_layers.monitoring.metrics",
    "moe_recipes.paths": "moe_recipes.recipe.paths",
    "moe_recipes.schema": "moe_recipes.recipe.schema",
    "moe_recipes.step_log": "moe_layers.monitoring.step_log",
    "moe_recipes.stopping": "moe_layers.monitoring.stop_file",
}


class _AliasImporter:
    """A finder and loader. An alias is the same module object, imported only when asked for."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name in ALIASES else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(ALIASES[module.__name__])

    def get_code(self, name: str) -> Any:  # for `python -m`
        spec: Any = find_spec(ALIASES[name])
        return spec.loader.get_code(spec.name)


def install() -> None:
    """Make the names in `ALIASES` importable."""
    importer: Any = _AliasImporter()
    sys.meta_path.append(importer)
