"""Flags that are accepted, but mean something else with our layer. A job says so at its start."""

import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from moe_megatron.config import cuda_graphs
from moe_megatron.config.problems import flags_of

_LIBRARIES = {"deepep": "DeepEP", "deepepv2": "DeepEP", "hybridep": "HybridEP", "ncclep": "NCCL-EP"}
_announced: set[str] = set()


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
            "all-to-all over torch.distributed runs instead, and sends a token once to each node"
        )
    if config.moe_shared_expert_overlap and config.moe_shared_expert_intermediate_size:
        yield (
            f"{named('moe_shared_expert_overlap')}: Megatron's extra stream is not used. Our layer "
            "runs the shared expert during its own all-to-all instead"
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
