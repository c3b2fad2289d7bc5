"""Megatron's own `MoELayer` with our layer's weights, for `moe-layers bench`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from moe_layers import MoE
from moe_layers.parallel.groups import size_of
from moe_megatron.model.spec import stock_specs
from moe_megatron.pretrain import setup


@torch.no_grad()
def twin_of(layer: MoE) -> tuple[Any, Callable[[Tensor], Any]]:
    """Return Megatron's layer with `layer`'s weights, and a function from its input to its output.

    It has sequential experts and the all-gather dispatcher, its fastest without Transformer Engine.
    If `layer` splits its experts over all ranks, so does this, with the all-to-all dispatcher.
    """
    ours, like, ranks = layer.config, layer.router.weight, size_of(layer.groups.expert)
    config = TransformerConfig(
        num_layers=1, hidden_size=ours.model_dim, num_attention_heads=1, kv_channels=8,
        num_moe_experts=ours.num_experts, moe_ffn_hidden_size=ours.hidden_dim,
        moe_router_topk=ours.top_k, moe_router_pre_softmax=not ours.renormalizes,
        moe_router_dtype="fp32", expert_model_parallel_size=ranks,
        moe_token_dispatcher_type="allgather" if ranks == 1 else "alltoall",
        activation_func=F.silu, gated_linear_unit=True, add_bias_linear=False,
        params_dtype=like.dtype, use_cpu_initialization=True, transformer_impl="local",
    )  # fmt: skip
    setup.start_ranks(config)
    setup.seed_everything(0)
    whole: TransformerLayer = build_module(stock_specs(config)[0], config=config)
    twin = whole.mlp.to(like.device)
    twin.router.weight.copy_(like)
    for number, expert in enumerate(twin.experts.local_experts):
        expert.linear_fc1.weight.copy_(layer.experts.w_in[number])
        expert.linear_fc2.weight.copy_(layer.experts.w_out[number])
    return twin, lambda x: twin(x)[0]
