"""Gradient-accumulation fusion: the kernels add a weight's gradient straight into a buffer.

Autograd would have each call write a whole gradient, and then add those up.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layers.kernels.precision import no_autocast

Jobs = list[Callable[[], Any]]  # work that was put off, to be run in order


class Buffer(NamedTuple):
    """Where a kernel puts a weight's gradient.

    Attributes:
        tensor: Contiguous and shaped like the weight, in fp32 or a half dtype.
        add: Whether to add to it, or to overwrite it.
        later: If it is a list, the matmul is not run but appended to it.
    """

    tensor: Tensor
    add: bool
    later: Jobs | None = None

    def fill(self, matmul: Callable[["Buffer"], Any]) -> Tensor:
        """Have `matmul` write to the buffer that it is given, now or `later`."""
        if self.later is None:
            matmul(self)
        else:
            self.later.append(functools.partial(matmul, self._replace(later=None)))
        return self.tensor

    def put(self, gradient: Tensor) -> Tensor:
        """Add or copy in a `gradient` that was computed elsewhere, and return the buffer."""
        return self.tensor.add_(gradient) if self.add else self.tensor.copy_(gradient)


class Accumulator:
    """Sums one weight's gradient over the calls of one forward pass, such as an exchange's chunks.

    The calls take `attach()` in place of the weight. After the last of their backward passes,
    autograd gets what `finish` returns. A subclass can keep the sum in a host's own buffer.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self._sum: Tensor | None = None
        self._backward_pass = -1

    @property
    def dtype(self) -> torch.dtype:
        """The buffer's."""
        return self.weight.dtype

    def attach(self) -> Tensor:
        """A view of the weight, whose gradient is that of `finish`."""
        attached: Tensor = _Finish.apply(self.weight, self)
        return attached

    def next_buffer(self) -> Buffer:
        """Where the backward pass of the next call is to put its gradient."""
        # An earlier pass that wanted only the input's gradient has left a sum that nobody took.
        current = torch._C._current_graph_task_id()
        if self._sum is not None and current == self._backward_pass:
            return Buffer(self._sum, True)
        self._sum, self._backward_pass = self.weight.new_empty(self.weight.shape), current
        return Buffer(self._sum, False)

    def finish(self) -> Tensor | None:
        """The gradient that autograd gets."""
        total, self._sum = self._sum, None
        return total


class Delayed(Accumulator):
    """Puts off the matmuls of a weight's gradient, so that they can hide communication.

    The backward pass does not reach the weight. It appends one job to `jobs`, which runs the
    matmuls and then gives the weight its gradient through autograd, hooks included.

    Args:
        accumulator: Where the gradient goes in the end.
        jobs: Whoever gives this list must run what appears in it.
    """

    def __init__(self, accumulator: Accumulator, jobs: Jobs) -> None:
        super().__init__(accumulator.weight.detach().requires_grad_())
        self._accumulator, self._jobs = accumulator, jobs
        self._matmuls: Jobs = []

    def next_buffer(self) -> Buffer:
        return self._accumulator.next_buffer()._replace(later=self._matmuls)

    def finish(self) -> None:
        self._jobs.append(self._deliver)

    def _deliver(self) -> None:
        with torch.no_grad(), no_autocast(self.weight.device):
            while self._matmuls:
                self._matmuls.pop(0)()
        with torch.enable_grad():
            link = _Deliver.apply(self._accumulator.weight, self._accumulator)
        link.backward(torch.empty_like(link))


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, accumulator: Accumulator) -> Tensor:
        ctx.accumulator = accumulator
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, None]:
        return ctx.accumulator.finish(), None


class _Finish(torch.autograd.Function):
    """Autograd runs this node once all calls that took its output have run their backward."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, accumulator: Accumulator) -> Tensor:
        ctx.accumulator = accumulator
        ctx.set_materialize_grads(False)
        return weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is not None:
            ctx.accumulator.next_buffer().put(grad)
        return ctx.accumulator.finish(), None
