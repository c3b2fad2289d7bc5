"""Which of our activations an experts module computes.

Names prove nothing here: `limit` clamps before the function in one model and after it in another.
So the module's attributes only suggest candidates, and its own code has to agree with one.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_layers.config import ACTIVATIONS, GLU
from moe_layers.kernels.select import outside_compiled_graphs
from moe_layers.kernels.torch_backend.experts import activate
from moe_layers.options import ConfigError

_CLAMPS, _SLOPES = ("limit", "swiglu_limit"), ("alpha", "swiglu_alpha")


def activation_of(module: Any) -> tuple[str, GLU]:
    """The `activation` and `glu` of `functional.experts`. Raises `ConfigError` if none fits."""
    traits = (getattr(module, name, None) for name in ("act_fn", *_CLAMPS, *_SLOPES))
    _remember(module, *traits)
    found: tuple[str, GLU] = module._moe_layers_activation
    return found


@outside_compiled_graphs
def _remember(module: Any, *traits: Any) -> None:
    if getattr(module, "_moe_layers_traits", None) != traits:
        module._moe_layers_activation, module._moe_layers_traits = _recognise(module), traits


def _numbers(module: Any, names: tuple[str, ...]) -> list[float]:
    values = (getattr(module, name, None) for name in names)
    return [float(one) for one in values if isinstance(one, int | float) and 0 < one < torch.inf]


def _candidates(module: Any) -> Iterator[tuple[str, GLU]]:
    clamps, slopes = [None, *_numbers(module, _CLAMPS)], [1.0, 1.702, *_numbers(module, _SLOPES)]
    for clamp, offset, slope in itertools.product(clamps, (0.0, 1.0), slopes):
        glu = GLU(clamp=clamp, offset=offset, sigmoid_slope=slope)
        for name, (_, gated) in ACTIVATIONS.items():
            if gated == module.has_gate and not any(glu.conflicts(name)):
                yield name, glu


def _probe(gated: bool) -> Tensor:
    """Rows of two hidden units, from near 0 to far beyond any clamp; each gate meets each value."""
    sizes = torch.logspace(-2, 6, 41, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, linear = torch.cartesian_prod(values, values).view(-1, 2, 2).unbind(2)
    return torch.cat([gate, linear], 1) if gated else values.view(-1, 2)


@torch.no_grad()
def _recognise(module: Any) -> tuple[str, GLU]:
    function = getattr(module, "act_fn", None)
    if not (isinstance(function, nn.Module) and function.state_dict()):  # a learned one will move
        ours = _probe(module.has_gate)
        if module.has_gate:
            theirs = ours.clone() if module.is_concatenated else ours[:, [0, 2, 1, 3]]
            expected, scale = module._apply_gate(theirs), 1 + ours[:, 2:].abs()
        else:
            expected, scale = module.act_fn(ours.clone()), torch.ones_like(ours)
        # Some models compute in fp32. The two GELUs differ by 5e-4.
        tolerance = 1e-6 * (expected.abs() + scale)
        for name, glu in _candidates(module):
            if ((activate(ours, *ACTIVATIONS[name], glu) - expected).abs() <= tolerance).all():
                return name, glu
    described = [getattr(function, "__name__", type(function).__name__)] if function else []
    described += [f"limit {limit}" for limit in _numbers(module, _CLAMPS)]
    raise ConfigError(
        f"experts_implementation='moe_layers' has no kernel for the activation of "
        f"{type(module).__name__} ({', '.join(described) or 'its _apply_gate'}): use 'grouped_mm'"
    )
