"""Patches that our models need where fairseq has no extension point. Stock models see none."""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from fairseq import checkpoint_utils, utils
from fairseq.models import transformer_lm
from fairseq.modules import SinusoidalPositionalEmbedding
from fairseq.trainer import Trainer
from fairseq.utils import make_positions
from torch import Tensor, inf, nn

from moe_layers.compat.registry import patches_of

from .workarounds import model_and_criterion

PATCHES = patches_of("fairseq")


@PATCHES.permanent(essential=True)
def trainer_class(choose: Callable[[type, nn.Module, nn.Module | None], type]) -> None:
    """fairseq-train binds the name `Trainer` before it loads a plugin, so `__new__` must choose.

    Args:
        choose: Gives the class to build, from the one that was called, the model and the criterion.
    """

    def new(cls: type, *arguments: Any, **options: Any) -> Any:
        model, criterion = model_and_criterion(arguments, options)
        return object.__new__(cls if model is None else choose(cls, model, criterion))

    Trainer.__new__ = new


@PATCHES.permanent(essential=True)
def awaited_save(ours: type, run: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """While rank 0 writes, the others would go on to a collective, and time out there.

    Args:
        ours: The class of the trainers whose saves are changed.
        run: Takes the trainer and the whole save, copies and deletions included, on every rank.
    """
    save = checkpoint_utils.save_checkpoint

    @functools.wraps(save)
    def save_checkpoint(cfg: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
        whole_save = functools.partial(save, cfg, trainer, *arguments, **options)
        return run(trainer, whole_save) if isinstance(trainer, ours) else whole_save()

    checkpoint_utils.save_checkpoint = save_checkpoint


@PATCHES.scoped(essential=True)
def dummy_batches(task: Any, train_step: Callable[..., Any]) -> Iterator[None]:
    """fairseq counts a dummy batch's tokens unless the batch is the last of its step.

    Args:
        task: The task whose `train_step` is replaced within the context.
        train_step: One that does not count them.
    """
    with mock.patch.object(task, "train_step", train_step):
        yield


@PATCHES.permanent(essential=True, once=False)
def expert_gradients(optimizer: Any, reduce_experts: Callable[[nn.Module], None]) -> None:
    """fairseq never reduces the gradients of experts, even where several ranks hold the same ones.

    Args:
        optimizer: The optimizer whose `all_reduce_grads` is extended.
        reduce_experts: Runs on the module after the dense gradients are reduced.
    """
    reduce_dense = optimizer.all_reduce_grads

    def reduce(module: nn.Module) -> None:
        reduce_dense(module)
        reduce_experts(module)

    optimizer.all_reduce_grads = reduce


@PATCHES.scoped(essential=True)
def sharded_load(load: Callable[..., dict[str, Any]]) -> Iterator[None]:
    """The trainer would give every rank the optimizer state of all experts, in the form it has.

    Args:
        load: Stands in for `load_checkpoint_to_cpu` within the context, and reads this rank's part.
    """
    with mock.patch.object(checkpoint_utils, "load_checkpoint_to_cpu", load):
        yield


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, ValueError):
        raise ValueError(f"{text} is code, which is not run: write out its value") from None


@PATCHES.scoped(essential=True)
def literals_only() -> Iterator[None]:
    """Its parser and its models pass some flags to `eval`, and `moe-layers check` runs nothing."""
    with (
        mock.patch.object(utils, "eval", _literal, create=True),
        mock.patch.object(transformer_lm, "eval", _literal, create=True),
    ):
        yield


def _empty_mask(x: Tensor) -> Tensor:
    return x.new_empty(0)


@PATCHES.permanent(once=False)
def no_future_mask(decoder: Any) -> None:
    """The decoder builds a [length, length] causal mask, which sparse attention never reads.

    Args:
        decoder: One whose layers are all sparse. They get an empty tensor instead.
    """
    decoder.buffered_future_mask = _empty_mask


@PATCHES.scoped(essential=True)
def traceable_decoder(decoder: Any) -> Iterator[None]:
    """A trace would keep the example's length, and whether it had padding.

    Args:
        decoder: Within the context it always masks padding, and caches nothing by length.
    """

    def future_mask(x: Tensor) -> Tensor:
        return x.new_full((x.shape[0], x.shape[0]), -inf).triu(1)

    with contextlib.ExitStack() as stack:
        # The decoder reads this flag only to decide that it always makes a padding mask.
        stack.enter_context(mock.patch.object(decoder, "cross_self_attention", True))
        stack.enter_context(mock.patch.object(decoder, "buffered_future_mask", future_mask))
        if isinstance(positions := decoder.embed_positions, SinusoidalPositionalEmbedding):
            pad = positions.padding_idx
            table = positions.get_embedding(
                pad + 1 + decoder.max_positions(), positions.embedding_dim, pad
            )

            def look_up(tokens: Tensor, **_: Any) -> Tensor:
                return nn.functional.embedding(make_positions(tokens, pad), table)

            stack.enter_context(mock.patch.object(positions, "forward", look_up))
        yield
