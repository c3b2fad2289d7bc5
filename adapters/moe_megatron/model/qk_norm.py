"""OLMoE's norm of queries and keys, which spans all heads. Megatron's own takes each apart."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from moe_layers.options import ConfigError


class NormAcrossHeads(torch.nn.RMSNorm):
    """For the slots `q_layernorm` and `k_layernorm`. `hidden_size` is one head's width."""

    def __init__(self, config: Any, hidden_size: int, eps: float, heads: int) -> None:
        super().__init__(heads * hidden_size, eps, dtype=config.params_dtype)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [..., heads, dim]."""
        return super().forward(x.flatten(-2)).view_as(x)


def with_norms_across_heads(layer: Any, config: Any) -> Any:
    """A copy of a `layer`'s spec with those two slots swapped."""
    if config.tensor_model_parallel_size > 1:
        raise ConfigError(
            "--qk-layernorm-across-heads needs all heads on one rank: use "
            "--tensor-model-parallel-size 1 (in a recipe, parallel.tensor)"
        )
    attention = layer.submodules.self_attention
    counts = {"q_layernorm": config.num_attention_heads, "k_layernorm": config.num_query_groups}
    norms = {slot: _builder(heads) for slot, heads in counts.items()}
    attention = dataclasses.replace(
        attention, submodules=dataclasses.replace(attention.submodules, **norms)
    )
    submodules = dataclasses.replace(layer.submodules, self_attention=attention)
    return dataclasses.replace(layer, submodules=submodules)


def _builder(heads: int) -> Any:
    class OfHeads(NormAcrossHeads):
        def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
            super().__init__(config, hidden_size, eps, heads)

    return OfHeads
