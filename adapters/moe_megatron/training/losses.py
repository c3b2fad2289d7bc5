"""A layer's auxiliary losses: attached and logged as Megatron does, and summed for our own log."""

from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from moe_layers import MoE, MoEOutput
from moe_layers.parallel.shared_tokens import summed
from moe_layers.stats import MoEStats

try:
    from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker

    def _log(*arguments: Any, **options: Any) -> None:
        get_moe_metrics_tracker().record(*arguments, **options)

except ImportError:  # megatron-core 0.16
    _log = moe_utils.save_to_aux_losses_tracker


_LOGGED_AS = {
    "balance": "load_balancing_loss",
    "sequence": "seq_load_balancing_loss",
    "global_batch": "global_load_balancing_loss",
    "load_importance": "load_importance_loss",
    "z": "z_loss",
}


class AttachesLosses:
    """The part of `FusedMoELayer` that accounts for its calls."""

    config: Any
    pg_collection: Any
    moe: MoE
    layer_number = 1
    is_mtp_layer = False
    last_stats: MoEStats | None = None
    _totals: Tensor | float = 0.0

    def set_layer_number(self, layer_number: int) -> None:
        """Megatron calls it with the layer's number in the whole model, from 1."""
        self.layer_number = layer_number

    def attach_losses(self, hidden: Tensor, out: MoEOutput) -> Tensor:
        """Count the call `out`. Returns `hidden`, whose gradient then carries its losses."""
        stats = out.stats
        for name, loss in stats.losses.items():
            if getattr(self.moe.config.losses, name):
                _log(
                    _LOGGED_AS[name],
                    loss,
                    self.layer_number,
                    self.config.num_layers,
                    reduce_group=self.pg_collection.tp_cp,
                )
        choices = stats.tokens * self.moe.config.top_k
        sums = [stats.losses["balance"], (stats.dropped.double() * choices).round(), choices]
        totals = torch.cat([torch.stack([x.double() for x in sums]), stats.tokens_per_expert])
        self._totals, self.last_stats = self._totals + totals, stats
        loss = out.aux_loss
        if self.config.calculate_per_token_loss:  # Megatron divides by the step's tokens at the end
            loss = loss * summed(stats.tokens, self.pg_collection.tp_cp)
        attached: Tensor = moe_utils.MoEAuxLossAutoScaler.apply(hidden, loss)
        return attached

    def take_totals(self) -> Tensor | float:
        """This rank's sums since the last call, or 0 if the layer has not trained since.

        Returns:
            [3 + experts]: the balance loss, dropped choices, all choices, each expert's tokens.
        """
        totals, self._totals = self._totals, 0.0
        return totals
