"""An unpickler that imports and calls nothing that the file names.

Other projects' checkpoints hold their own classes, which torch's safe loader refuses. Here each
becomes an `Inert` record of what it was given.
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


class Inert:
    arguments: tuple[Any, ...]
    state: Any = None
    entries: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        record = super().__new__(cls)
        record.arguments, record.entries = arguments, {}
        return record

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


class RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return _HARMLESS.get((module, name)) or type(name, (Inert,), {})


def plain(value: Any) -> Any:
    """Settings as JSON can hold them: a namespace or a config as a dict, an enum as its value."""
    if isinstance(value, Inert):
        state = value.state if isinstance(value.state, dict) else {}
        for key in ("_content", "_val"):  # omegaconf's containers and leaves
            if key in state:
                return plain(state[key])
        return plain(value.arguments[0] if len(value.arguments) == 1 else state or None)
    if isinstance(value, dict):
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    return value if isinstance(value, bool | int | float | str) else None
