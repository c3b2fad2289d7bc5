"""The indexers in a Megatron step: their loss, their log, and the dense stage."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layers import AttentionOutput, advance_indexers
from moe_layers.training.indexers import (
    AttachLoss,
    advance_indexers_if_updated,
    indexers_in,
    train_indexers_alone,
)


class IndexerLosses:
    """One layer's, summed over a step's microbatches.

    Megatron sets the scale of auxiliary losses only in a model with experts. So the loss gets the
    loss scale here, and `end_step` divides its gradient by the number of microbatches.

    Args:
        config: Megatron's config.
        weight: The factor on this layer's loss.
    """

    def __init__(self, config: Any, weight: float) -> None:
        self._config, self._weight = config, weight
        self.microbatches, self.sums = 0, torch.zeros(2, dtype=torch.float64, device="cpu")

    def attach(self, found: AttentionOutput) -> Tensor:
        """The attention's output, whose gradient then carries the loss."""
        if found.loss is None or found.recall is None or not torch.is_grad_enabled():
            return found.output
        figures = torch.stack([found.loss.detach(), found.recall]).double()
        batch, _, queries, _ = found.output.shape
        # With per-token losses, Megatron divides by the step's tokens at the end.
        weight = self._weight * (batch * queries if self._config.calculate_per_token_loss else 1)

        def gradient(one: Tensor) -> Tensor:
            self.microbatches, self.sums = self.microbatches + 1, figures + self.sums.to(one.device)
            scale = self._config.grad_scale_func
            return (one if scale is None else scale(one).reshape(())) * weight

        attached: Tensor = AttachLoss.apply(found.output, found.loss, gradient)
        return attached


def end_step(model: nn.Module, config: Any) -> tuple[dict[str, float], bool]:
    """Every rank must call it, once the gradients are reduced.

    Returns:
        `indexer_loss` and `indexer_recall`, as in the metrics file; and whether the step was dense.
    """
    totals = torch.zeros(4).double().cuda()
    for layer in model.modules():
        losses = getattr(layer, "indexer_losses", None)
        if losses is None or not losses.microbatches:
            continue
        counts = [losses.microbatches, layer.indexer.is_dense]  # type: ignore[union-attr]
        totals += torch.cat([losses.sums, losses.sums.new_tensor(counts)])
        for weight in () if config.calculate_per_token_loss else layer.indexer.parameters():  # type: ignore[union-attr]
            if (grad := getattr(weight, "main_grad", weight.grad)) is not None:
                grad /= losses.microbatches
        losses.microbatches, losses.sums = 0, torch.zeros_like(losses.sums)
    dist.all_reduce(totals)  # a pipeline stage without indexers must hold still too
    loss, recall, calls, dense = totals.tolist()
    if dense:
        train_indexers_alone(model)
    if any(weight.requires_grad for one in indexers_in(model) for weight in one.parameters()):
        (advance_indexers_if_updated if config.fp16 else advance_indexers)(model)
    return {
        "indexer_loss": loss / calls,
        "indexer_recall": recall / calls,
    } if calls else {}, dense > 0
