"""A model's mask as the facts that our attention takes, with nothing of size queries x keys."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from moe_layers.options import ConfigError


class _NoTensorError(ConfigError, AttributeError):
    """An `AttributeError` too, since wrappers probe their arguments with `hasattr`."""


class KeyMask:
    """What each layer is given in place of a tensor.

    Args:
        keys: How many keys are in use. A static cache holds more.
        causal: Whether later keys are hidden.
        window: As `layouts.Window` counts it.
        padding: [batch, keys], True on padding.
        documents: [batch, keys], for packed sequences.
    """

    ndim = 4  # `generate` may build it ahead, and the model must not take it for a 2D mask

    def __init__(
        self,
        keys: int,
        causal: bool,
        window: int | None = None,
        padding: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> None:
        self.keys, self.causal, self.window = keys, causal, window
        self.padding, self.documents = padding, documents

    @functools.cached_property
    def layout_documents(self) -> Tensor | None:
        """With padding on the left as a document, so that a layout starts at the first token."""
        if self.padding is None:
            return self.documents
        started = (~self.padding).cumsum(1) > 0
        return started.long() + (0 if self.documents is None else self.documents)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise _NoTensorError(
            "attn_implementation='moe_layers' cannot run a model that computes with its "
            "attention mask itself: use 'sdpa' or 'eager'"
        )

    def __getitem__(self, _: Any) -> NoReturn:
        self.__torch_function__()

    def __getattr__(self, _: str) -> NoReturn:
        self.__torch_function__()


def describe_mask(
    *,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    **rest: Any,
) -> KeyMask | Tensor:
    """As `AttentionMaskInterface` calls it. Any other kind of mask is drawn whole."""
    if isinstance(attention_mask, KeyMask):
        return attention_mask
    facts: dict[str, Any] = {}
    if not _read(mask_function, facts) or ("one_sided" in facts and "causal" not in facts):
        rest |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        whole: Tensor = masking_utils.sdpa_mask(
            q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset,
            mask_function=mask_function, attention_mask=attention_mask, **rest,
        )  # fmt: skip
        return whole
    lined_up = "causal" in facts or "window" in facts
    keys = min(int(q_offset) + q_length - kv_offset, kv_length) if lined_up else kv_length
    real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    padding = None if real is None else ~real[:, kv_offset : kv_offset + keys].to(torch.bool)
    return KeyMask(keys, "causal" in facts, facts.get("window"), padding, facts.get("documents"))


def _read(function: Callable[..., Any], facts: dict[str, Any]) -> bool:
    """Whether `function` is made only of parts that we know. What they say goes into `facts`."""
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        return False
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    held = dict(zip(function.__code__.co_freevars, cells, strict=True))
    match function.__qualname__.partition(".")[0]:
        case "and_masks":
            return all(_read(part, facts) for part in held["mask_functions"])
        case "remap_positions_for_packed_sequence":  # distances within a document stay the same
            return _read(held["mask_function"], facts)
        case "causal_mask_function":
            facts["causal"] = True
        case "sliding_window_overlay" if "window" not in facts:
            facts |= {"window": held["sliding_window"], "one_sided": True}
        case "sliding_window_bidirectional_overlay" if "window" not in facts:
            facts["window"] = held["sliding_window"] + 1
        case "packed_sequence_mask_function" if "documents" not in facts:
            ids = held["packed_sequence_mask"]
            facts["documents"] = ids
            return bool((ids.diff() >= 0).all())  # for us, an id that returns is a new document
        case name:
            return name == "bidirectional_mask_function"
    return True
