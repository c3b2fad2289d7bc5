"""What happened in one call."""

import torch
from torch import Tensor

from moe_layers.kernels.plans.experts import count_per_expert
from moe_layers.parallel.dispatch.traffic import Traffic
from moe_layers.routing.route import Route


class MoEStats:
    """Figures on this rank's real tokens.

    Each is worked out when asked for. Those on routing are tensors on the layer's device, so the
    host waits only when you read a value.
    """

    def __init__(
        self, route: Route, losses: dict[str, Tensor], backend: str, traffic: Traffic
    ) -> None:
        if (
            route.probs.requires_grad
            or route.scores.requires_grad
            or route.output_weights is not None
        ):
            # Keeping statistics must not keep the graph.
            route = route.updated(
                scores=route.scores.detach(), probs=route.probs.detach(), log_partition=None,
                evidence=None, output_weights=None,
            )  # fmt: skip
            losses = {name: loss.detach() for name, loss in losses.items()}
        self._route, self.losses = route, losses  # unweighted
        self.backend = backend
        self._traffic = traffic

    @property
    def tokens(self) -> Tensor:
        """The number of real tokens."""
        return self._route.demand.sum() // self._route.experts.shape[1]

    @property
    def tokens_per_expert(self) -> Tensor:
        """[num_experts] int64: how many tokens each expert received."""
        return count_per_expert(self._route.experts, len(self._route.demand))

    def tokens_per_expert_at(self, choice: int) -> Tensor:
        """[num_experts] int64: each expert's tokens of the first (0) or a later `choice` alone."""
        return count_per_expert(self._route.experts[:, choice], len(self._route.demand))

    @property
    def dropped(self) -> Tensor:
        """The share of the tokens' `top_k` choices that found their expert full."""
        demand, overflow = self._route.demand, self._route.overflow
        count = demand.new_zeros(()) if overflow is None else overflow.sum()
        return count / demand.sum().clamp(min=1)

    def dropped_at(self, choice: int) -> Tensor:
        """How many tokens' first (0), second (1) or later `choice` found its expert full."""
        overflow = self._route.overflow
        return self.tokens * 0 if overflow is None else overflow[:, choice].sum()

    @property
    def entropy(self) -> Tensor:
        """Mean entropy of a token's probabilities over all experts, in nats."""
        per_token = torch.special.entr(self._route.probs).sum(-1)
        return self._route.sum_over_real_tokens(per_token) / self.tokens.clamp(min=1)

    @property
    def imbalance(self) -> Tensor:
        """The busiest expert's load over the mean load: 1 when even, 0 without tokens."""
        load = self.tokens_per_expert
        return load.max() * len(load) / load.sum().clamp(min=1)

    @property
    def bytes_sent(self) -> int:
        """Of the tokens, scores and results that this rank's forward pass gave to others."""
        return self._traffic.bytes_sent

    @property
    def bytes_between_nodes(self) -> int:
        """The part of `bytes_sent` that left this node. 0 without `exchange.ranks_per_node`."""
        return self._traffic.bytes_between_nodes

    @property
    def bytes_within_nodes(self) -> int:
        """The rest of `bytes_sent`."""
        return self.bytes_sent - self.bytes_between_nodes

    @property
    def exchange_seconds(self) -> float:
        """The time that this rank's forward pass spent on communication and not on work."""
        return self._traffic.seconds

    def __repr__(self) -> str:
        return (
            f"MoEStats(tokens_per_expert={self.tokens_per_expert}, entropy={self.entropy}, "
            f"imbalance={self.imbalance}, backend={self.backend!r})"
        )
