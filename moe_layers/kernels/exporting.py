"""Whether a graph is being captured for a runtime that has none of our kernels."""

import torch

from moe_layers.kernels.select import outside_compiled_graphs


@outside_compiled_graphs
def _is_exporting() -> bool:
    """Traced by torch 2.11's compiler, this would be True under `torch.compile` too."""
    return torch.compiler.is_exporting()


def exporting() -> bool:
    """`torch.onnx.export` captures by `torch.export`, or with `dynamo=False` by tracing."""
    return _is_exporting() or torch.jit.is_tracing()
