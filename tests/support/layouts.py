"""The layouts that must equal one process, and a rank's share worked out independently."""

import pytest
import torch

# name -> ranks, expert, tensor
LAYOUTS = {
    "data 2": (2, 1, 1),
    "expert 2": (2, 2, 1),
    "expert 4": (4, 4, 1),
    "tensor 2": (2, 1, 2),
    "expert 2 x tensor 2": (4, 2, 2),
    "expert 2 with 2 replicas": (4, 2, 1),
    "tensor 2 with 2 replicas": (4, 1, 2),
}
on_every_layout = pytest.mark.parametrize(
    ("size", "expert", "tensor"), LAYOUTS.values(), ids=LAYOUTS
)


def share(tensors, rank, expert, tensor, gated):
    """What `rank` should hold of these whole tensors."""

    def cut(name, whole):
        if "experts." not in name:
            return whole
        mine = whole.chunk(expert)[rank // tensor % expert]
        if name.endswith("w_out"):
            return mine.chunk(tensor, 2)[rank % tensor]
        if name.endswith("out_proj.bias"):
            return mine[
                :,
                mine.shape[1] * (rank % tensor) // tensor : mine.shape[1]
                * (rank % tensor + 1)
                // tensor,
            ]
        return torch.cat(
            [half.chunk(tensor, 1)[rank % tensor] for half in mine.chunk(1 + gated, 1)], 1
        )

    return {name: cut(name, whole) for name, whole in tensors.items() if "version" not in name}
