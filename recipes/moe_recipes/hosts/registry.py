"""Find hosts in the entry point group `moe_layers.hosts`."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from importlib.util import find_spec, module_from_spec
from types import ModuleType

from moe_layers.options import ConfigError, suggest
from moe_recipes.hosts.interface import Host

_GROUP = "moe_layers.hosts"


def host_names() -> list[str]:
    """Return the names of all registered hosts, sorted."""
    return sorted(entry_points(group=_GROUP).names)


def find_host(name: str, installed: bool = True) -> Host:
    """Return a new instance of the host that is registered as `name`.

    Args:
        name: the name of its entry point, which is a recipe's `host`.
        installed: whether the modules in `Host.needs` must be present. A host can check a recipe
            without them.

    Raises:
        ConfigError: if the name is unknown, or a module is missing.
    """
    hosts = entry_points(group=_GROUP)
    if name not in hosts.names:
        remedy = suggest(name, hosts.names) if hosts else "install moe-layers, as `make setup` does"
        raise ConfigError(f"host={name!r} is not known: {remedy}")
    entry = hosts[name]
    if (module := _import_without_parent(entry.module)) is None:
        raise ConfigError(f"host={name!r} has no module {entry.module}: install it again")
    host: Host = getattr(module, entry.attr)()
    for needed in host.needs if installed else ():
        if not find_spec(needed):
            command = host.install_command()
            remedy = f"Install it with:\n  {command}" if command else "Install it"
            raise ConfigError(f"host={name} needs the module {needed}. {remedy}")
    return host


def host_for_format(checkpoint_format: str, installed: bool = True) -> Host | None:
    """Return a host with this `Host.checkpoint_format`, or None if there is none.

    Of several, the one that is named like the format is chosen. `installed` is `find_host`'s.
    """
    for name in sorted(host_names(), key=lambda name: name != checkpoint_format):
        if find_host(name, installed=False).checkpoint_format == checkpoint_format:
            return find_host(name, installed)
    return None


def _import_without_parent(name: str) -> ModuleType | None:
    """An adapter's own `__init__` may import its framework, which takes seconds."""
    parent = name.rpartition(".")[0]
    if not parent or name in sys.modules:
        return import_module(name) if name in sys.modules or find_spec(name) else None
    package = find_spec(parent)
    spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
    if spec is None or spec.loader is None:
        return None
    module = module_from_spec(spec)
    if spec.submodule_search_locations is None:
        spec.loader.exec_module(module)
        return module
    # Listed, a subpackage can import its own modules. Unlisted again, later imports run the parent.
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    finally:
        for loaded in [one for one in sys.modules if f"{one}.".startswith(f"{name}.")]:
            del sys.modules[loaded]
    return module
