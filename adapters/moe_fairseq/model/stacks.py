"""Finds the stacks of fairseq's transformer layers in any model."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from fairseq.models.wav2vec import wav2vec2
from fairseq.modules import TransformerSentenceEncoderLayer
from fairseq.modules.transformer_layer import (
    TransformerDecoderLayerBase,
    TransformerEncoderLayerBase,
)
from torch import nn

from moe_layers import MoE

_LAYERS = (
    TransformerEncoderLayerBase,
    TransformerDecoderLayerBase,
    TransformerSentenceEncoderLayer,
    wav2vec2.TransformerSentenceEncoderLayer,
)
# The last number in a layer's name is its index. Wrappers may follow it.
_NAME = re.compile(r"(.*)\.(\d+)((?:\.[^\d.][^.]*)*)")


class Stack(NamedTuple):
    """The transformer layers in one list of modules."""

    name: str  # of the list, such as `encoder.sentence_encoder.layers`
    role: str  # "encoder" or "decoder", by the layers' class
    owner: Any  # the module that holds the list
    layers: dict[int, Any]  # by their index in it

    @property
    def depth(self) -> int:
        """One more than the last layer's index."""
        return max(self.layers) + 1


def moe_layers_of(model: nn.Module) -> list[MoE]:
    """The `MoE` modules in `model`, in the order of `model.modules()`."""
    return [module for module in model.modules() if isinstance(module, MoE)]


def stacks_of(model: nn.Module) -> list[Stack]:
    """The stacks in `model`, the encoders first. One that has several names is listed once."""
    found: dict[tuple[str, str, str], dict[int, Any]] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, _LAYERS) and (parts := _NAME.fullmatch(name)):
            role = "decoder" if isinstance(module, TransformerDecoderLayerBase) else "encoder"
            found[parts[1], parts[3], role][int(parts[2])] = module
    stacks: dict[tuple[Any, ...], Stack] = {}
    for (name, _, role), layers in found.items():
        owner = model.get_submodule(name.rpartition(".")[0])
        stacks.setdefault((*layers.values(),), Stack(name, role, owner, layers))
    return sorted(stacks.values(), key=lambda stack: stack.role == "decoder")
