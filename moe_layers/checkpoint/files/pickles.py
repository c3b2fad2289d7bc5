"""An unpickler that imports and calls nothing that the file names.

Other projects' checkpoints hold their own classes, which torch's safe loader refuses. Here each
becomes a `Placeholder`.
"""

import pickle
from collections import OrderedDict
from typing import Any

import torch

_HARMLESS = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch", "Size"): tuple,
    **{(module, "set"): list for module in ("builtins", "__builtin__")},
}


class Placeholder:
    """Stands for an object of a class that is not imported, and keeps what it was given."""

    arguments: tuple[Any, ...]
    state: Any = None
    entries: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "Placeholder":
        record = super().__new__(cls)
        record.arguments, record.entries = arguments, {}
        return record

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:  # pickle fills a list by this name
        self.entries[len(self.entries)] = value


class RestrictedUnpickler(pickle.Unpickler):
    """Gives a `Placeholder` class for every name but dtypes and a few containers."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return _HARMLESS.get((module, name)) or type(name, (Placeholder,), {})


def as_json(value: Any) -> Any:
    """Reduce unpickled settings to what JSON can hold.

    Args:
        value: anything that `RestrictedUnpickler` returned.

    Returns:
        A dict for a namespace or a config, the value of an enum, and None for what is unknown.
    """
    if isinstance(value, Placeholder):
        state = value.state if isinstance(value.state, dict) else {}
        for key in ("_content", "_val"):  # omegaconf's containers and leaves
            if key in state:
                return as_json(state[key])
        return as_json(value.arguments[0] if len(value.arguments) == 1 else state or None)
    if isinstance(value, dict):
        return {str(key): as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(inner) for inner in value]
    return value if isinstance(value, bool | int | float | str) else None
