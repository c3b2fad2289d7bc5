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


def logged_layers(config: Any) -> int:
    """The rows of a per-layer log for Megatron's `config`."""
    return int(config.num_layers + (config.mtp_num_layers or 0))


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
        vars(self.moe.router)["is_mtp_layer"] = self.is_mtp_layer  # a hybrid stack looks for it

    @property
    def log_index(self) -> int:
        """The layer's row in logs, from 0. Each depth of multi-token prediction has one more."""
        if not self.is_mtp_layer:  # 0.16 numbers those on from the decoder's itself
            return self.layer_number - 1
        depth = getattr(self.moe.router, "mtp_layer_number", None) or self.layer_number
        return int(self.config.num_layers + min(depth, self.config.mtp_num_layers) - 1)

    def attach_losses(self, hidden: Tensor, out: MoEOutput) -> Tensor:
        """Count the call `out`. Returns `hidden`, whose gradient then carries its losses."""
        stats, config = out.stats, self.config
        is_repeated = self.is_mtp_layer and config.mtp_use_repeated_layer
        calls = config.mtp_num_layers if is_repeated else 1
        for name, loss in stats.losses.items():
            if getattr(self.moe.config.losses, name):
                _log(
                    _LOGGED_AS[name],
                    loss / calls if is_repeated else loss,
                    self.log_index + 1,
                    logged_layers(config),
                    reduce_group=self.pg_collection.tp_cp,
                )
        choices = stats.tokens * self.moe.config.top_k
        balance = stats.losses["balance"] / calls
        sums = [balance, (stats.dropped.double() * choices).round(), choices]
        totals = torch.cat([torch.stack([x.double() for x in sums]), stats.tokens_per_expert])
        self._totals, self.last_stats = self._totals + totals, stats
        loss = out.aux_loss
        if is_repeated:  # Megatron averages the balance losses over the calls, and sums the z loss
            z = self.moe.config.losses.z * out.z_loss
            loss = (loss - z) / calls + z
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
