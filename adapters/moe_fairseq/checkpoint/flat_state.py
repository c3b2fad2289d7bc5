"""Under `--fp16`, fairseq's stock trainer saves one flat optimizer state for all parameters."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor


def unflatten(optimizer_state: Any, shapes: Sequence[Sequence[int]]) -> None:
    """Cut a flat state into one for each parameter, in place. Any other state is left as it is.

    Args:
        optimizer_state: A checkpoint's `last_optimizer_state`, or None.
        shapes: The whole shapes of the trained parameters, in the optimizer's order.
    """
    groups = (optimizer_state or {}).get("param_groups", [])
    if [group["params"] for group in groups] != [[0]]:
        return
    flat, sizes = optimizer_state["state"].get(0, {}), [prod(shape) for shape in shapes]
    parts = {
        key: value.split(sizes)
        for key, value in flat.items()
        if isinstance(value, Tensor) and value.shape == (sum(sizes),)
    }
    if flat and not parts:  # another model's, which the optimizer will refuse
        return
    groups[0]["params"] = list(range(len(shapes)))
    optimizer_state["state"] = {
        index: {key: _own(value) for key, value in flat.items() if key not in parts}
        | {key: cut[index].view(shape) for key, cut in parts.items()}
        for index, shape in enumerate(shapes)
    }


def _own(value: Any) -> Any:
    """An optimizer may count its steps in a tensor, in place."""
    return value.clone() if isinstance(value, Tensor) else value
