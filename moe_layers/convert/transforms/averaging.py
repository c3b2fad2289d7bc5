"""The mean of several checkpoints of one model."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_layers import stamp
from moe_layers.checkpoint.lazy import Box, LazyTensor, shape_of
from moe_layers.checkpoint.weights import Weights, listed
from moe_layers.config import MoEConfig
from moe_layers.convert.registry import formats
from moe_layers.options import ConfigError, flatten, options_of

Source = tuple[Path, Weights]
_ATTENTION_LAYOUT = re.compile(r"(.*\.)?layout(_of_layer_\d+)?(_version)?")
_BLOCK = 1 << 20  # elements


def averaged(sources: Sequence[Source]) -> Weights:
    """Average checkpoints, or refuse them by the name of what makes them different models.

    Args:
        sources: each checkpoint's path, for errors, and its weights.

    Returns:
        The mean, whose tensors are computed only when they are read. Whatever has no mean is that
        of the highest step, or else of the last source.
    """
    *others, newest = sorted(sources, key=lambda source: source[1].step or 0)
    for other in others:
        if difference := _difference(other[1], newest[1]):
            raise ConfigError(
                f"{other[0]} and {newest[0]} are not the same model: {difference}. "
                "Give checkpoints of one model"
            )
    model = newest[1]
    tensors = {
        key: _mean([one.tensors[key] for _, one in sources]) if _has_mean(key, tensor) else tensor
        for key, tensor in model.tensors.items()
    }
    return Weights(model.host, tensors, model.settings, model.step)


def _has_mean(key: str, tensor: LazyTensor) -> bool:
    """Stamps and attention layouts may have been cast. Values in 8 bits depend on their scales."""
    is_number = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    describes = key.rpartition(".")[2] == stamp.KEY or _ATTENTION_LAYOUT.fullmatch(key)
    return is_number and tensor.dtype.itemsize > 1 and not describes


def _difference(first: Weights, second: Weights) -> str | None:
    if first.host != second.host:
        return f"one is a {first.host} model, and the other a {second.host} one"
    layers = second.layers
    for prefix, config in first.layers.items():
        changed = prefix in layers and _changed(_function(config), _function(layers[prefix]))
        if changed:
            return f"in the MoE layer {prefix}".rstrip(". ") + f", {changed}"
    if (host := formats().get(first.host)) and (
        changed := _changed(host.architecture(first), host.architecture(second))
    ):
        return changed
    if lone := first.tensors.keys() ^ second.tensors.keys():
        return f"only one has {listed(lone)}"
    differences = (_of_tensors(key, one, second.tensors[key]) for key, one in first.tensors.items())
    return next(filter(None, differences), None)


def _function(config: MoEConfig) -> dict[str, Any]:
    """The options that change what a layer computes, and not only how it is trained."""
    options, values = options_of(MoEConfig), flatten(config)
    values["routing.renormalize"] = config.renormalizes
    return {path: values[path] for path in values if options[path].rule.affects == "model"}


def _changed(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    return "; ".join(
        f"{name} is {value!r} and {second[name]!r}"
        for name, value in first.items()
        if second.get(name, value) != value
    )


def _of_tensors(key: str, first: LazyTensor, second: LazyTensor) -> str | None:
    if first.shape != second.shape:
        return f"{key} has the shapes {[*first.shape]} and {[*second.shape]}"
    if _has_mean(key, first) != _has_mean(key, second):
        return f"{key} is {first.dtype} and {second.dtype}"
    is_layout = _ATTENTION_LAYOUT.fullmatch(key)
    is_counter = first.numel == 1 and not is_layout
    if _has_mean(key, first) or is_counter or key.rpartition(".")[2] == stamp.KEY:
        return None
    if torch.equal(*(one.read().to(_comparable(first, second)) for one in (first, second))):
        return None
    if is_layout:
        return f"the attention layout {key} differs"
    return f"{key} differs, and values of {first.dtype} have no mean"


def _comparable(first: LazyTensor, second: LazyTensor) -> torch.dtype:
    return first.dtype if first.dtype == second.dtype else torch.float64


def _mean(parts: list[LazyTensor]) -> LazyTensor:
    dtype = functools.reduce(torch.promote_types, {part.dtype for part in parts})
    # Twice the bits: no half-precision sum overflows, and equal values come back as they were.
    wide = torch.promote_types(dtype, torch.float32 if dtype.itemsize == 2 else torch.float64)

    def fetch(box: Box) -> Tensor:
        total = torch.zeros(shape_of(box), dtype=wide)
        for part in parts:
            _add(total, part.read(box))
        return total.div_(len(parts)).to(dtype)

    return LazyTensor(parts[0].shape, dtype, fetch)


def _add(total: Tensor, values: Tensor) -> None:
    """In blocks, or torch would first copy all of `values` into the wider dtype."""
    blocks = zip(total.view(-1).split(_BLOCK), values.reshape(-1).split(_BLOCK), strict=True)
    for sums, block in blocks:
        sums.add_(block)
