"""Whether a graph is being captured for a runtime that has none of our kernels."""

import torch


def exporting() -> bool:
    """`torch.onnx.export` captures by `torch.export`, or with `dynamo=False` by tracing."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()
