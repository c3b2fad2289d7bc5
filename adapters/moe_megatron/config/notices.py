"""Flags that are accepted, but mean something else with our layer. A job says so at its start."""

import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import __version__

from moe_megatron.config import cuda_graphs
from moe_megatron.config.problems import flags_of

_LIBRARIES = {"deepep": "DeepEP", "deepepv2": "DeepEP", "hybridep": "HybridEP", "ncclep": "NCCL-EP"}
_announced: set[str] = set()


def _fusion_ignores_clamp(config: Any) -> bool:
    is_fused = config.bias_activation_fusion and config.activation_func in (F.silu, F.gelu)
    return bool(is_fused) and __version__.startswith("0.16.")


def notices_of(config: Any) -> Iterator[str]:
    """A line for each such flag of a `TransformerConfig`."""

    def named(field: str) -> str:
        return " and ".join(flags_of(config, field))

    if not config.num_moe_experts:
        return
    precision = "bf16" if config.bf16 else "fp16" if config.fp16 else "fp32"
    for format in filter(lambda field: getattr(config, field), ("fp8", "fp4")):
        yield (
            f"{named(format)}: Megatron's layers keep {format}, and our MoE layer keeps its "
            f"weights and computes in {precision}"
        )
    if config.moe_token_dispatcher_type == "flex":
        library = _LIBRARIES.get(config.moe_flex_dispatcher_backend, "its library")
        yield (
            f"{named('moe_token_dispatcher_type')} flex: {library} is neither used nor needed. Our "
            "all-to-all over torch.distributed runs instead"
        )
    if config.moe_shared_expert_overlap and config.moe_shared_expert_intermediate_size:
        yield (
            f"{named('moe_shared_expert_overlap')}: Megatron's extra stream is not used. Our layer "
            "runs the shared expert during its own all-to-all instead"
        )
    for field in ("moe_router_force_load_balancing", "moe_router_force_biased"):
        if getattr(config, field, None) not in (None, False):
            yield f"{named(field)}: the router's logits are random, which suits only a benchmark"
    if config.activation_func_clamp_value is not None and _fusion_ignores_clamp(config):
        yield (
            f"{named('activation_func_clamp_value')}: our experts clamp, but this Megatron's fused "
            "activation does not. For its dense layers, add --no-bias-swiglu-fusion"
        )
    if config.init_model_with_meta_device:
        yield (
            f"{named('init_model_with_meta_device')}: without FSDP, Megatron leaves its own layers "
            "uninitialised. Give --load, or drop it"
        )
    if cuda_graphs.implementation_of(config) != "none" and not any(cuda_graphs.problems_of(config)):
        yield (
            f"{named('cuda_graph_impl')}: the graphs hold {' '.join(cuda_graphs.scopes_of(config))}"
            ", and our MoE layer runs outside them"
        )


def announce(config: Any) -> None:
    """Print the notices of `config` on the first rank. A later call repeats none."""
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))
    for line in notices_of(config) if rank == 0 else ():
        if line not in _announced:
            _announced.add(line)
            print(f"moe-layers: {line}.", flush=True)
