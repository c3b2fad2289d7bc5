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
    traits = (getattr(module, name, None) for name in ("act_fn", "training", *_CLAMPS, *_SLOPES))
    _remember(module, *traits)
    found: tuple[str, GLU] = module._moe_layers_activation
    return found


@outside_compiled_graphs
def _remember(module: Any, *traits: Any) -> None:
    traits += (vars(module).get("_apply_gate", type(module)._apply_gate),)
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


@torch.inference_mode(False)
@torch.enable_grad()
def _their_values(module: Any, probe: Tensor) -> Tensor | None:
    """None for a function with weights, which will move, or that needs the model's width."""
    function = getattr(module, "act_fn", None)
    if isinstance(function, nn.Module) and function.state_dict():
        return None
    try:
        if not module.has_gate:
            values: Tensor = module.act_fn(probe.clone())
        elif module.is_concatenated:
            values = module._apply_gate(probe.clone())
        else:
            values = module._apply_gate(probe[:, [0, 2, 1, 3]])
    except (RuntimeError, IndexError):
        return None
    return None if values.requires_grad or values.shape != (len(probe), 2) else values


def _recognise(module: Any) -> tuple[str, GLU]:
    function, ours = getattr(module, "act_fn", None), _probe(module.has_gate)
    if (expected := _their_values(module, ours)) is not None:
        # Some models compute in fp32. The two GELUs differ by 5e-4.
        tolerance = 1e-6 * (expected.abs() + 1 + (ours[:, 2:].abs() if module.has_gate else 0))
        for name, glu in _candidates(module):
            if ((activate(ours, *ACTIVATIONS[name], glu) - expected).abs() <= tolerance).all():
                return name, glu
    described = [getattr(function, "__name__", type(function).__name__)] if function else []
    described += [f"limit {limit}" for limit in _numbers(module, _CLAMPS)]
    if "_apply_gate" in vars(module):
        described = ["the _apply_gate that it was given"]
    raise ConfigError(
        f"experts_implementation='moe_layers' has no kernel for the activation of "
        f"{type(module).__name__} ({', '.join(described) or 'its _apply_gate'}): use 'grouped_mm'"
    )
