"""The indexers' KL in a model's backward pass.

It rides on each attention's output, so it survives gradient checkpointing and counts once. Its
factor is the gradient that the model's loss is given, which holds any loss scale and the division
by accumulated batches.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_layers import AttentionOutput
from moe_layers.training.indexers import AttachLoss

PASS_KEYWORD = "moe_layers_pass"  # a model passes keywords that it does not know to `attend`


class ForwardPass:
    """Shared by the layers and the loss of one call. Without a loss, the factor stays 1."""

    factor: Tensor | float = 1.0


class LayerLosses:
    """One layer's.

    Args:
        weight: The factor on this layer's KL.
    """

    def __init__(self, weight: float) -> None:
        self._weight = weight
        self.calls = 0
        self.sums: Tensor | None = None  # of KL and recall

    def attach(self, found: AttentionOutput, current: ForwardPass | None) -> Tensor:
        """The attention's output, whose gradient then carries the KL."""
        if found.loss is None or found.recall is None or not found.loss.requires_grad:
            return found.output
        figures = torch.stack([found.loss.detach(), found.recall]).float()

        def gradient(one: Tensor) -> Tensor:
            self.sums = figures if self.sums is None else self.sums + figures
            self.calls += 1
            factor = 1.0 if current is None else current.factor
            return torch.as_tensor(factor).to(one) * self._weight

        attached: Tensor = AttachLoss.apply(found.output, found.loss, gradient)
        return attached


def indexer_metrics(model: nn.Module) -> dict[str, float]:
    """`indexer_loss` and `indexer_recall` on this rank, or nothing if no indexer has learned.

    They are means over the layers and over the backward passes since the last call.
    """
    calls, totals = 0, torch.zeros(2, device="cpu")
    for module in model.modules():
        losses = vars(module).get("indexer_losses")
        if losses is not None and losses.calls:
            calls, totals = calls + losses.calls, totals + losses.sums.cpu()
            losses.calls, losses.sums = 0, None
    names = ("indexer_loss", "indexer_recall")
    return dict(zip(names, (totals / calls).tolist(), strict=True)) if calls else {}


class _Passes:
    """The decoder's forward pre-hook. PEFT skips the hooks of the model around it."""

    latest: ForwardPass | None = None

    def __call__(self, _: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
        self.latest = ForwardPass()
        return arguments, keywords | {PASS_KEYWORD: self.latest}


class _FollowedLoss:
    """A model's `loss_function`, which tells the latest pass what gradient it is given."""

    def __init__(self, stock: Callable[..., Tensor], passes: _Passes, shifts: bool) -> None:
        self._stock, self._passes, self._shifts = stock, passes, shifts

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        loss = self._stock(*arguments, **options)
        current, self._passes.latest = self._passes.latest, None
        if current is None or not loss.requires_grad:
            return loss
        share: Any = 1.0
        if (total := options.get("num_items_in_batch")) is not None:  # of all accumulated batches
            if (targets := options.get("shift_labels")) is None:
                labels = options["labels"] if "labels" in options else arguments[1]
                targets = labels[..., 1:] if self._shifts else labels
            counted = (targets != options.get("ignore_index", -100)).sum()
            share = (counted / torch.as_tensor(total).to(counted.device).clamp(min=1)).reshape(())

        def note(gradient: Tensor) -> None:
            current.factor = gradient.reshape(()) * share

        loss.register_hook(note)
        return loss


def follow_passes(decoder: Any) -> None:
    decoder.indexer_passes = _Passes()
    decoder.register_forward_pre_hook(decoder.indexer_passes, with_kwargs=True)


def follow_loss(model: Any) -> None:
    """Does nothing but for a model with a loss, around a decoder with indexers."""
    generates = model.can_generate()
    for module in model.modules() if generates or model.loss_type else ():
        if (passes := vars(module).get("indexer_passes")) is not None:
            model.loss_function = _FollowedLoss(model.loss_function, passes, generates)
