"""A host that keeps the experts' gradients in buffers of its own."""

import torch

from moe_layers.kernels.ops.accumulation import Accumulator, Buffer


def adding_into_buffers(layer, dtype, start=0, offset=0):
    """The buffers, by their weights' names. `offset` moves them off their alignment."""
    weights = {f"experts.{name}": getattr(layer.experts, name) for name in ("w_in", "w_out")}
    buffers = {
        one: one.new_full((offset + one.numel(),), start, dtype=dtype)[offset:].view_as(one)
        for one in weights.values()
    }

    class InBuffer(Accumulator):
        def next_buffer(self):
            return Buffer(buffers[self.weight], True)

        def finish(self):
            return torch.zeros_like(self.weight)

    InBuffer.dtype = dtype
    layer.experts.host_accumulator = InBuffer
    return {name: buffers[weight] for name, weight in weights.items()}
