"""The router's losses, unweighted, over real tokens alone."""

from torch import Tensor

from moe_layers.routing.route import Route


def _real_tokens(route: Route, demand: Tensor) -> Tensor:
    return (demand.sum() // route.experts.shape[1]).clamp(min=1)


def balance_loss(route: Route, demand: Tensor) -> Tensor:
    """`E * sum(share of assignments * mean probability)`, which is 1 at an even load."""
    share = demand.to(route.probs.dtype) / demand.sum().clamp(min=1)
    mean_probs = route.sum_over_real_tokens(route.probs) / _real_tokens(route, demand)
    return len(demand) * (share * mean_probs).sum()


def z_loss(route: Route, demand: Tensor) -> Tensor:
    """The mean of `logsumexp(logits) ** 2`; zero when it is switched off."""
    if route.log_partition is None:
        return route.probs.new_zeros(())
    return route.sum_over_real_tokens(route.log_partition.square()) / _real_tokens(route, demand)
