"""Other MoE layers with our layer's weights, each in its fastest dropless setting."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layers import MoE
from moe_recipes.hosts import find_host

Twin = tuple[nn.Module, Callable[[Tensor], Any]]  # the module, and a call that gives its output


def _one_rank(device: torch.device) -> None:
    if not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def _transformers(implementation: str, layer: MoE) -> Twin:
    qwen, ours = import_module("transformers.models.qwen3_moe.modeling_qwen3_moe"), layer.config
    config = qwen.Qwen3MoeConfig(
        hidden_size=ours.model_dim,
        moe_intermediate_size=ours.hidden_dim,
        num_experts=ours.num_experts,
        num_experts_per_tok=ours.top_k,
        norm_topk_prob=ours.renormalizes,
        experts_implementation=implementation,
    )
    block = qwen.Qwen3MoeSparseMoeBlock(config).to(layer.router.weight)
    block.load_state_dict(
        {
            "gate.weight": layer.router.weight,
            "experts.gate_up_proj": layer.experts.w_in,
            "experts.down_proj": layer.experts.w_out,
        }
    )
    return block, block


def _megatron(layer: MoE) -> Twin:
    host = find_host("megatron")
    _one_rank(layer.router.weight.device)
    twin: Twin = host.own_layer(layer)
    return twin


class _SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * hidden, False), nn.Linear(hidden, width, False)

    def forward(self, x: Tensor) -> Any:
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


@torch.no_grad()
def _deepspeed(layer: MoE) -> Twin:
    ours, like = layer.config, layer.router.weight
    with contextlib.redirect_stdout(sys.stderr):
        os.environ.setdefault("DS_ACCELERATOR", like.device.type)
        module = import_module("deepspeed.moe.layer")
        _one_rank(like.device)
        import_module("deepspeed").init_distributed(dist.get_backend())
        twin = module.MoE(
            ours.model_dim, _SwiGLU(ours.model_dim, ours.hidden_dim), ours.num_experts,
            k=ours.top_k, min_capacity=0, drop_tokens=False, use_rts=False,
            top2_2nd_expert_sampling=False,
        ).to(like)  # fmt: skip
        twin.set_deepspeed_parallelism()
    twin.deepspeed_moe.gate.wg.weight.copy_(like)
    for number, expert in enumerate(twin.deepspeed_moe.experts.deepspeed_experts):
        expert.up.weight.copy_(layer.experts.w_in[number])
        expert.down.weight.copy_(layer.experts.w_out[number])
    return twin, lambda x: twin(x)[0]


@torch.no_grad()
def _tutel(layer: MoE) -> Twin:
    module, ours, like = import_module("tutel.moe"), layer.config, layer.router.weight
    _one_rank(like.device)
    experts = {"count_per_node": ours.num_experts, "hidden_size_per_expert": ours.hidden_dim}
    twin = module.moe_layer(
        {"type": "top", "k": ours.top_k, "capacity_factor": 0, "fp32_gate": True},
        ours.model_dim,
        {"type": "llama_ffn", **experts},
    ).to(like)
    twin.gates[0].wg.weight.copy_(like)
    for number, weight in enumerate((*layer.experts.w_in.chunk(2, 1), layer.experts.w_out), 1):
        getattr(twin.experts, f"W_fc{number}").copy_(weight.mT.flatten())
    return twin, twin


# Megatron comes last: without CUDA, its compatibility patches would mislead the others' imports.
PEERS: dict[str, Callable[[MoE], Twin]] = {
    "transformers grouped_mm": functools.partial(_transformers, "grouped_mm"),
    "transformers loop": functools.partial(_transformers, "eager"),
    "DeepSpeed": _deepspeed,
    "Tutel": _tutel,
    "Megatron": _megatron,
}


def is_capturable(name: str, weight: Tensor) -> bool:
    """Whether a peer with such weights keeps its token counts on the GPU, as a CUDA graph needs."""
    if name != "transformers grouped_mm" or not weight.is_cuda or weight.dtype != torch.bfloat16:
        return False
    return torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
