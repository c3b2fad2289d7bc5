"""Patches that our models need where fairseq has no extension point. Stock models see none."""

import ast
import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from fairseq import checkpoint_utils, options, utils
from fairseq.logging import progress_bar
from fairseq.models import transformer_lm
from fairseq.models.hubert import hubert
from fairseq.models.wav2vec import wav2vec2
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
def awaited_save(ours: type, run: Callable[[Any, functools.partial[Any]], Any]) -> None:
    """While rank 0 writes, the others would go on to a collective, and time out there.

    Args:
        ours: The class of the trainers whose saves are changed.
        run: Takes the trainer and the whole save, copies and deletions included, on every rank.
            The save's arguments are its keywords.
    """
    save = checkpoint_utils.save_checkpoint

    @functools.wraps(save)
    def save_checkpoint(*arguments: Any, **options: Any) -> Any:
        named = inspect.signature(save).bind(*arguments, **options).arguments
        trainer, whole_save = named["trainer"], functools.partial(save, **named)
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


@PATCHES.scoped(essential=True)
def loaded_weights(note: Callable[[nn.Module], None]) -> Iterator[None]:
    """Some models load pretrained weights as they are built, which new experts would replace.

    Args:
        note: Takes each linear layer whose weight is loaded within the context.
    """
    load = nn.Linear._load_from_state_dict

    def noting(linear: nn.Linear, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}weight" in state:
            note(linear)
        load(linear, state, prefix, *rest)

    with mock.patch.object(nn.Linear, "_load_from_state_dict", noting):
        yield


@PATCHES.permanent()
def command_line(
    before: Callable[[Any, Sequence[str]], None], after: Callable[[Any, Sequence[str], bool], None]
) -> None:
    """A plugin can add flags to a model or a task, but not to an executable.

    Args:
        before: Takes the parser and the words, once the user's folder is imported.
        after: Takes them once the parser has all other flags, and whether unknown ones are errors.
    """
    parse = options.parse_args_and_arch

    @functools.wraps(parse)
    def parse_with_ours(
        parser: Any,
        input_args: Any = None,
        parse_known: bool = False,
        suppress_defaults: bool = False,
        modify_parser: Any = None,
    ) -> Any:
        words = sys.argv[1:] if input_args is None else input_args
        stages = [lambda: before(parser, words), lambda: after(parser, words, not parse_known)]

        def modify(_: Any) -> None:  # fairseq calls it at those two moments
            if modify_parser:
                modify_parser(parser)
            stages.pop(0)()

        return parse(parser, input_args, parse_known, suppress_defaults, modify)

    options.parse_args_and_arch = parse_with_ours


_ON_LISTS = {ast.Add: operator.add, ast.Mult: operator.mul}


def _value(node: ast.expr) -> Any:
    """A literal, or lists that are joined and repeated, as wav2vec's convolutions are written."""
    if isinstance(node, ast.BinOp) and type(node.op) in _ON_LISTS:
        left, right = _value(node.left), _value(node.right)
        if isinstance(left, list) and (isinstance(right, list) or len(left) * right in range(1000)):
            return _ON_LISTS[type(node.op)](left, right)
    return ast.literal_eval(node)


def _literal(text: str) -> Any:
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, TypeError, ValueError):
        raise ValueError(f"{text} is code, which is not run: write out its value") from None


@PATCHES.scoped(essential=True)
def literals_only() -> Iterator[None]:
    """Its parser and its models pass some flags to `eval`, and `moe-layers check` runs nothing."""
    with contextlib.ExitStack() as stack:
        for module in (utils, transformer_lm, wav2vec2, hubert):
            stack.enter_context(mock.patch.object(module, "eval", _literal, create=True))
        yield


_start_wandb_run = progress_bar.WandBProgressBarWrapper.__init__


def _join_wandb_run(wrapper: Any, bar: Any, *arguments: Any, **options: Any) -> None:
    wrapper.wrapped_bar = bar
    if progress_bar.wandb.run is None:
        _start_wandb_run(wrapper, bar, *arguments, **options)


@PATCHES.permanent(once=False)
def resumed_wandb_config(config: Any) -> None:
    """fairseq logs its flags at each start, and a resumed W&B run refuses any that has changed.

    It also asks for the run anew in each epoch, and each time W&B makes an empty one in `./wandb`.

    Args:
        config: The run's. It takes new values from now on.
    """
    vars(config)["update"] = functools.partial(config.update, allow_val_change=True)
    progress_bar.WandBProgressBarWrapper.__init__ = _join_wandb_run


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
        if not hasattr(decoder, "document_ends"):  # that one's mask is made at each call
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
