"""Megatron's own validation of a command, as on a cluster with GPUs and Transformer Engine."""

import argparse
import copy
import math
import traceback
from collections.abc import Mapping
from typing import Any

from moe_megatron.compat import validation

# A job's script or container may set these where the command's file does not show it.
_AS_REQUIRED = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "NCCL_GRAPH_REGISTER": "0",
    "NVTE_CPU_OFFLOAD_V1": "1",
}


def fewest_ranks(args: argparse.Namespace) -> int:
    """The smallest world size that the parallel sizes in `args` allow."""
    tensor = args.tensor_model_parallel_size
    experts = (args.expert_tensor_parallel_size or tensor) * args.expert_model_parallel_size
    dense = tensor * args.context_parallel_size
    return int(math.lcm(dense, experts) * args.pipeline_model_parallel_size)


def validated(args: argparse.Namespace, variables: Mapping[str, str]) -> tuple[Any, str | None]:
    """The `TransformerConfig` that Megatron makes of `args`, or else its first objection."""
    from megatron.training import arguments

    args = copy.deepcopy(args)
    args.rank, args.world_size = 0, fewest_ranks(args)
    args.moe_permute_fusion = args.apply_rope_fusion = False  # it looks for these kernels
    args.deterministic_mode = False  # it changes this process
    if args.use_megatron_fsdp or args.use_torch_fsdp2:
        variables = {"CUDA_DEVICE_MAX_CONNECTIONS": "8", **variables}
    try:
        with validation.pretended_cluster({**_AS_REQUIRED, **variables}):
            arguments.validate_args(args, {"tokenizer_type": "GPT2BPETokenizer"})
            return arguments.core_transformer_config_from_args(args), None
    except (Exception, SystemExit) as error:
        last = traceback.extract_tb(error.__traceback__)
        line = next(frame.line for frame in reversed(last) if "megatron" in frame.filename)
        said = " ".join(str(error).split())
        is_worded = said and isinstance(error, AssertionError | ValueError | RuntimeError)
        return None, said if is_worded else f"{type(error).__name__} at `{line}`"
