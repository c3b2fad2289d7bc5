"""Our layer in the stages that Megatron's 1F1B overlap of the all-to-all calls.

The schedule has four nodes for a layer: routing and the shared expert, the dispatch, the experts,
and the combine. The second and fourth run on its communication stream. Each node has an autograd
graph of its own, and no two microbatches are between the first and the last at once: while one
goes forward, another only goes backward. So one call's state is enough.
"""

import contextlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moe_layers.kernels.ops.accumulation import Jobs
from moe_layers.kernels.precision import compute_dtype
from moe_layers.parallel.dispatch.protocol import Chunk, Received
from moe_layers.training.balance import not_counting
from moe_megatron.training.losses import AttachesLosses


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.rows = [len(tensor) for tensor in tensors]
        return tensors[0].new_empty_strided((sum(ctx.rows), tensors[0].shape[1]), (0, 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.split_with_sizes(ctx.rows))


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _joined(grads), None


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _on_this_stream(tensor: Tensor) -> Tensor:
    """Or its memory could be reused, on the stream that made it, while this one still reads it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream())
    return tensor


class _Handover:
    """Takes matrices from one node to the next, and shows the schedule a stand-in for them.

    The schedule frees the storage of a node's inputs, which Megatron's layer has copied by then.
    Our router and kernels keep theirs for backward. A stand-in has no storage to lose, and still
    carries the gradient back.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, list[Tensor]] = {}

    def leave(self, name: str, tensors: Sequence[Tensor]) -> Tensor:
        self._waiting[name] = [tensor.detach() for tensor in tensors]
        stand_in: Tensor = _Leave.apply(*tensors)
        return stand_in

    def arrive(self, name: str, stand_in: Tensor) -> tuple[Tensor, ...]:
        tensors = [_on_this_stream(tensor) for tensor in self._waiting.pop(name)]
        arrived: tuple[Tensor, ...] = _Arrive.apply(stand_in, tensors)
        return arrived


class _Call:
    """One microbatch between `route` and `postprocess`."""

    def __init__(self, routed: Any, shape: torch.Size) -> None:
        self.routed, self.shape, self.handover = routed, shape, _Handover()
        self.chunks: Sequence[Chunk] = ()
        self.choices: list[tuple[Tensor, int | None]] = []  # `experts` and `max_rows` by chunk


class _FlexManager(SimpleNamespace):
    """With `--moe-token-dispatcher-type flex`, the schedule leaves notes here for DeepEP."""

    def get_number_of_tokens_per_expert(self) -> None:
        return None


class Stages(AttachesLosses):
    """The part of `FusedMoELayer` that the schedule calls in place of `forward`."""

    training: bool
    shared_expert_overlap = False  # the schedule then expects the shared expert's output

    def _set_up_stages(self) -> None:
        self.token_dispatcher = SimpleNamespace(_comm_manager=_FlexManager())
        # Each version empties one of these after a layer whose attention was a CUDA graph.
        self.cudagraph_tensor_store: dict[str, Tensor] = {}
        self.te_cuda_graph_tensor_store = self.cudagraph_tensor_store
        self._routed_jobs: Jobs = []
        self._shared_jobs: Jobs = []
        self._call: Any = None

    def _inputs(
        self, hidden_states: Tensor, padding_mask: Tensor | None, replay: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Our layer's `x`, `padding_mask` and `experts` for Megatron's arguments."""
        raise NotImplementedError

    def _delaying(self, experts: Any, jobs: Jobs) -> Any:
        return experts.delaying_gradients(jobs if self.config.delay_wgrad_compute else None)

    def shared_experts_compute(self, hidden_states: Tensor) -> Tensor | None:
        """The shared expert's output for `hidden_states`, [sequence, batch, hidden], or None."""
        if (shared := self.moe.shared) is None:
            return None
        with self._delaying(shared.expert, self._shared_jobs):
            output, _ = shared(hidden_states.flatten(0, 1), None, compute_dtype(hidden_states))
        shaped: Tensor = output.view_as(hidden_states)
        return shaped

    def route(
        self,
        hidden_states: Tensor,
        padding_mask: Tensor | None = None,
        replay_topk_idx: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """The scores, which carry the auxiliary losses, and the choices. Arguments: `forward`'s."""
        # Under full recompute the schedule itself repeats this, and only then with gradients.
        counts = self.training and torch.is_grad_enabled()
        with contextlib.nullcontext() if counts else not_counting(self.moe):
            x, padding, experts = self._inputs(hidden_states, padding_mask, replay_topk_idx)
            routed = self.moe.route(x, padding, experts=experts)
        self._call, scores = _Call(routed, x.shape), routed.inputs.scores
        if counts:
            scores = self.attach_losses(scores, routed.output(scores))
        return scores, routed.inputs.experts

    def preprocess(
        self, hidden_states: Tensor, probs: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        """Stand-ins for the tokens of `hidden_states` and for `probs`, which `route` gave."""
        call = self._call
        return call.handover.leave("tokens", [call.routed.inputs.x]), call.handover.leave(
            "scores", [probs]
        )

    def dispatch(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """The all-to-all of what `hidden_states` and `probs` stand in for. Returns stand-ins."""
        call, handover = self._call, self._call.handover
        (x,), (scores,) = handover.arrive("tokens", hidden_states), handover.arrive("scores", probs)
        # All of it here: a backward step on the compute stream would wait for the all-to-all.
        choices = _on_this_stream(call.routed.inputs.experts)
        call.chunks = call.routed.prepare(Received(x, choices, scores))
        for chunk in call.chunks:
            chunk.start_dispatch()
        received = [chunk.finish_dispatch() for chunk in call.chunks]
        call.choices = [(one.experts, one.max_rows) for one in received]
        tokens = handover.leave("tokens", [one.x for one in received])
        return tokens, handover.leave("scores", [one.scores for one in received])

    def routed_experts_compute(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        """Run this rank's experts on what `dispatch` gave as `hidden_states` and `probs`."""
        call, handover = self._call, self._call.handover
        arrived = (
            handover.arrive("tokens", hidden_states),
            call.choices,
            handover.arrive("scores", probs),
        )
        with self._delaying(self.moe.experts, self._routed_jobs):
            outputs = [
                call.routed.run_experts(Received(x, _on_this_stream(experts), scores, max_rows))
                for x, (experts, max_rows), scores in zip(*arrived, strict=True)
            ]
        return handover.leave("tokens", outputs), None

    def combine(self, output: Tensor) -> Tensor:
        """The all-to-all back, of what `output` stands in for. Returns each token's sum."""
        call = self._call
        for chunk, rows in zip(call.chunks, call.handover.arrive("tokens", output), strict=True):
            chunk.start_combine(rows)
        return _joined([chunk.finish_combine() for chunk in call.chunks])

    def postprocess(self, output: Tensor, shared_expert_output: Tensor | None) -> Tensor:
        """The layer's output, from the `output` of `combine` and any `shared_expert_output`."""
        call, self._call = self._call, None
        if call.routed.padding is not None:
            _on_this_stream(call.routed.padding)
        hidden: Tensor = call.routed.routed_output(output).view(call.shape).transpose(0, 1)
        if shared_expert_output is None:
            return hidden.contiguous()
        return (_on_this_stream(shared_expert_output) + hidden).contiguous()

    def backward_dw(self, routed_experts: bool = True, shared_experts: bool = False) -> None:
        """Compute the delayed weight gradients of the `routed_experts` or the `shared_experts`."""
        for asked, jobs in (routed_experts, self._routed_jobs), (shared_experts, self._shared_jobs):
            while asked and jobs:
                jobs.pop(0)()
