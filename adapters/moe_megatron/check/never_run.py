"""The accepted parts of a command that have never run with our layer."""

from collections.abc import Iterator
from typing import Any

from moe_megatron.config import cuda_graphs

# Flags, and what about them is wired from Megatron's source alone.
_BY_FLAG = {
    "--fp8-format --fp4-format": "Megatron's quantized layers beside ours",
    "--tp-comm-overlap": "Transformer Engine's overlap beside our layer",
    "--overlap-moe-expert-parallel-comm": "on CUDA streams; it is tested on CPUs",
    "--fine-grained-activation-offloading": "the copies between GPU and CPU",
    "--use-precision-aware-optimizer --optimizer-cpu-offload": "that optimizer on stacked experts",
}


def parts_of(config: Any, typed_flags: tuple[str, ...], stack: str = "") -> Iterator[str]:
    """A line for each.

    Args:
        config: The command's `TransformerConfig`.
        typed_flags: The flags on its command line.
        stack: Its hybrid layer pattern, if it has one.
    """
    yield "our layer on a GPU, or beside Transformer Engine: it is tested on CPUs"
    for flags, part in _BY_FLAG.items():
        if given := [flag for flag in flags.split() if flag in typed_flags]:
            yield f"{' and '.join(given)}: {part}"
    if cuda_graphs.implementation_of(config) != "none" and not any(cuda_graphs.problems_of(config)):
        yield "CUDA graphs of the layers around ours"
    if "M" in stack:
        yield "Mamba layers beside ours: hybrid stacks are tested without them"
