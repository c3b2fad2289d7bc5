"""What Megatron does to a router from outside: it records and replays it, and forces its load.

T tokens choose k of E experts. Megatron numbers them sequence first, and our router batch first.
"""

from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from torch import Tensor

_REPLAYING = (RouterReplayAction.REPLAY_FORWARD, RouterReplayAction.REPLAY_BACKWARD)


def _other_order(per_token: Tensor, outer: int, inner: int) -> Tensor:
    return per_token.unflatten(0, (outer, inner)).transpose(0, 1).flatten(0, 1)


class RouterControls:
    """Connects a layer's router to `moe_enable_routing_replay` and the `moe_router_force_*` fields.

    Args:
        layer: Our `MoELayer`, whose `moe` is built.
    """

    def __init__(self, layer: Any) -> None:
        self._layer, self._sizes = layer, (0, 0)  # of the current call: sequence and batch
        self._replay: Any = None
        router = layer.moe.router
        if layer.config.moe_enable_routing_replay:
            self._replay = RouterReplay()  # it adds itself to Megatron's global list
            self._replay.is_mtp_layer = layer.is_mtp_layer
            router.on_top_k, router.replays_top_k = self._record, True
        if layer.moe.config.routing.random_logits:
            router.draw_logits = self._draw_logits
        router.router_replay = self._replay  # where Megatron looks for it

    def before_routing(self, x: Tensor, given: Tensor | None = None) -> Tensor | None:
        """Call this once before each call of the router, on recomputation too.

        Args:
            x: [sequence, batch, hidden]
            given: The `replay_topk_idx` that Megatron passes with a chunk of a microbatch.

        Returns:
            [T, k] choices to replay, batch first, or None.
        """
        self._sizes, replay = (x.shape[0], x.shape[1]), self._replay
        if replay is None:
            return None
        replay.layer_number = self._layer.layer_number
        if replay.router_replay_action not in _REPLAYING:
            return None
        choices = self._next_choices() if given is None else given
        expected = [x.shape[0] * x.shape[1], self._layer.moe.config.top_k]
        if [*choices.shape] != expected:
            raise ValueError(
                f"the choices to replay in layer {replay.layer_number} have shape "
                f"{[*choices.shape]}: they must be {expected}, for this rank's tokens, "
                "sequence first"
            )
        return _other_order(choices.to(x.device), *self._sizes)

    def _next_choices(self) -> Tensor:
        replay = self._replay
        choices: Tensor | None = getattr(replay, "call_topk_idx", None)  # not in 0.16
        if choices is None and replay.router_replay_action == RouterReplayAction.REPLAY_FORWARD:
            choices = replay.target_topk_idx
        elif choices is None and replay.replay_backward_list:
            choices = replay.replay_backward_list.pop(0)
        if choices is None:
            raise ValueError(
                f"layer {replay.layer_number} has no choices left for "
                f"{replay.router_replay_action}: call RouterReplay.set_replay_data before each "
                "microbatch's forward pass"
            )
        return choices

    def _record(self, choices: Tensor) -> None:
        if self._replay.router_replay_action != RouterReplayAction.RECORD:
            return
        # Padding chooses no expert here, but Megatron's own layer must be able to replay it.
        first = torch.arange(choices.shape[1], device=choices.device)
        choices = torch.where(choices == self._layer.moe.config.num_experts, first, choices)
        self._replay.record_indices(_other_order(choices, *self._sizes[::-1]))

    def _draw_logits(self, logits: Tensor) -> Tensor:
        """From Megatron's generators, which it seeds by rank, saves, and rewinds to recompute."""
        layer, numbers = self._layer, logits
        spread = getattr(layer.config, "moe_router_force_biased", None)  # not in 0.16
        if layer.config.moe_router_force_load_balancing or spread is None:
            numbers = moe_utils.apply_random_logits(numbers)
        if spread is not None:
            numbers = moe_utils.apply_biased_logits(numbers, spread, layer.layer_number)
        return _other_order(numbers, *self._sizes)
