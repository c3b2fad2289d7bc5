"""Lets ranks with split experts run different numbers of layers, as their beam searches do.

A layer's all-to-all needs every rank. So before each call the ranks agree on which layer runs next,
and a rank that wants another one, or has finished, takes part with no tokens.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layers import MoE
from moe_layers.experts.module import Experts
from moe_layers.experts.wrappers import inside


def split_layers(model: nn.Module) -> list[MoE]:
    """The MoE layers of `model` whose experts are split over ranks."""
    return [one for one in model.modules() if isinstance(one, MoE) and one.groups.splits_experts]


@contextlib.contextmanager
def in_lockstep(model: nn.Module) -> Iterator[None]:
    """Within this context each rank may call `model`'s layers as it likes, without gradients.

    Every rank must enter it. A rank leaves it once all have finished, unless it has failed.
    """
    layers = split_layers(model)
    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(layers):
            wait = functools.partial(_serve_until, layers, index)
            hooks.enter_context(layer.register_forward_pre_hook(wait))
        yield
    if layers:
        _serve_until(layers, len(layers))


@torch.no_grad()
def _serve_until(layers: list[MoE], wanted: int, *_: Any) -> None:
    """The lowest index goes first, so a rank that is behind catches up with the others."""
    while True:
        lowest = torch.tensor(wanted, device=_no_tokens(layers[0]).device)
        dist.all_reduce(lowest, dist.ReduceOp.MIN, layers[0].groups.world)
        if (index := int(lowest)) == wanted:
            return
        # `forward` passes the hooks by: this call is in no log, and waits for no turn.
        layers[index].forward(_no_tokens(layers[index]))


def _no_tokens(layer: MoE) -> Tensor:
    empty: Tensor = inside(layer.experts, Experts).w_in.new_empty(0, layer.config.model_dim)
    return empty
