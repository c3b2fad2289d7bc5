"""How the indexers' losses join whatever criterion trains the model, and reach its log.

A layer attaches its loss to its output, which also holds under activation checkpointing. The
criterion's own gradient, which arrives first, says by how much to scale it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from moe_layers import AttentionOutput
from moe_layers.options import ConfigError
from moe_layers.training.indexers import AttachLoss, indexers_in

LOGGED = ("indexer_loss", "indexer_recall")
CALLS = "indexer_calls"


class _Microbatch:
    """The one under way. Backward may run in another thread, so this is no context variable."""

    figures: list[Tensor] | None = None  # while a watched criterion runs
    scale: Tensor | None = None
    layers = 1


class _NoteScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, sample_size: Any) -> Tensor:
        ctx.sample_size = sample_size
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # fairseq sums losses, and divides the gradients by the step's sample sizes.
        _Microbatch.scale = grad.float().mean() * ctx.sample_size / _Microbatch.layers
        return grad, None


def attach(found: AttentionOutput, weight: float) -> Tensor:
    """The attention's output, whose gradient then carries `weight` times the loss."""
    if found.loss is None or found.recall is None:
        return found.output
    if _Microbatch.figures is not None:
        _Microbatch.figures.append(torch.stack([found.loss.detach(), found.recall]).float())

    def gradient(one: Tensor) -> Tensor:
        if _Microbatch.scale is None:
            raise ConfigError(
                "an indexer learns only under our trainer: train with fairseq-train, "
                "or call watch(criterion, model) of moe_fairseq.model.attention.indexer_losses"
            )
        return one * _Microbatch.scale * weight

    attached: Tensor = AttachLoss.apply(found.output, found.loss, gradient)
    return attached


def watch(criterion: nn.Module, model: nn.Module) -> None:
    """From now on, the backward pass of `criterion`'s loss trains the indexers of `model` too."""
    if not (layers := len(indexers_in(model))):
        return

    def begin(*_: Any) -> None:
        _Microbatch.figures, _Microbatch.layers = [], layers

    def end(module: nn.Module, _: Any, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        (loss, sample_size, log), figures = outputs, _Microbatch.figures or []
        _Microbatch.figures = None
        if module.training:
            sums = sum(figures, loss.new_zeros(2, dtype=torch.float32))
            log = log | dict(zip(LOGGED, sums, strict=True)) | {CALLS: len(figures)}
        return _NoteScale.apply(loss, sample_size), sample_size, log

    criterion.register_forward_pre_hook(begin)
    criterion.register_forward_hook(end)


def means_of(totals: dict[str, Any]) -> dict[str, float]:
    """The metrics, from the sums of the criterion's logs."""
    calls = totals.get(CALLS)
    return {key: float(totals[key] / calls) for key in LOGGED} if calls else {}
