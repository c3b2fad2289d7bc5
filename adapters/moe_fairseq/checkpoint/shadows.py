"""A stock encoder's optimizer lists the fast path's copies of the weights, which a twin freezes."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_layers.convert.formats.fairseq import SHADOWS


def drop_shadows(optimizer_state: Any, trained: nn.Module) -> None:
    """Take the copies out of a stock model's state, in place. Any other state is left as it is.

    Args:
        optimizer_state: A checkpoint's `last_optimizer_state`, flat or not, or None.
        trained: The twin, and then its criterion.
    """
    listed = [
        weight
        for name, weight in trained.named_parameters()
        if weight.requires_grad or name.rpartition(".")[2] in SHADOWS
    ]
    kept = [at for at, weight in enumerate(listed) if weight.requires_grad]
    groups = (optimizer_state or {}).get("param_groups", [])
    if len(groups) != 1 or len(kept) == len(listed):
        return
    state, saved = optimizer_state["state"], groups[0]["params"]
    if len(saved) == len(listed):
        groups[0]["params"] = list(range(len(kept)))
        optimizer_state["state"] = {
            new: state[saved[old]] for new, old in enumerate(kept) if saved[old] in state
        }
    elif saved == [0]:
        flat, sizes = state.get(0, {}), [weight.numel() for weight in listed]
        for key, value in flat.items():
            if isinstance(value, Tensor) and value.shape == (sum(sizes),):
                parts = value.split(sizes)
                flat[key] = torch.cat([parts[at] for at in kept])
