"""The attention module."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn

from moe_layers.attention import stored
from moe_layers.attention.across_ranks import AttendAcrossRanks
from moe_layers.attention.patterns import Layout, Rule, TopK, Window
from moe_layers.attention.selection import choosing
from moe_layers.attention.selection.indexer import Index
from moe_layers.compat.ddp import attention_layouts_under_ddp
from moe_layers.compat.state_dicts import stamps_in_set_state_dict
from moe_layers.config import BACKENDS
from moe_layers.kernels import dropout as dropout_keys
from moe_layers.kernels.ops.attention import inputs
from moe_layers.kernels.ops.attention.check import backend_for
from moe_layers.kernels.ops.attention.op import OPS, Operands
from moe_layers.kernels.plans.documents import ids_on_host
from moe_layers.kernels.precision import compute_dtype
from moe_layers.options import ConfigError, option, validate
from moe_layers.parallel.context import Split
from moe_layers.parallel.groups import Group, Groups, rank_in, size_of


@dataclass(frozen=True)
class _Arguments:
    num_heads: int = option(help="query heads, over all ranks", at_least=1)
    max_seq_length: int = option(help="the longest sequence or document", at_least=1)
    causal: bool | None = option(help="whether later tokens are hidden")
    dropout: float = option(help="on the attention's weights", at_least=0, below=1)
    scale: float | None = option(help="of the scores")
    softcap: float | None = option(help="the scores' bound", above=0)
    backend: str = option(help="the kernels", choices=BACKENDS)


class AttentionOutput(NamedTuple):
    """What `SparseAttention` returns with an `index`. In eval mode, the last two are None."""

    output: Tensor
    loss: Tensor | None  # the indexer's KL divergence, a mean over real tokens: add it to yours
    recall: Tensor | None  # the share of dense attention's weight in the chosen blocks, on a sample


def _apply_patches() -> None:
    attention_layouts_under_ddp()
    stamps_in_set_state_dict()


class SparseAttention(nn.Module):
    """Softmax attention over the keys that a layout allows.

    Args:
        layout: One of `moe_layers.layouts`.
        num_heads: Query heads, over all ranks.
        max_seq_length: The longest sequence or document.
        causal: None follows the layout's direction. True makes any layout causal, to the token.
        dropout: The rate of dropout on the attention weights, in training.
        scale: The factor on the scores; by default `head_dim ** -0.5`.
        softcap: Turns each scaled score s into `softcap * tanh(s / softcap)`, before any bias.
        backend: `auto`, `triton`, `cpp` or `torch`.
        groups: With them, a tensor rank may pass its share of the heads, and a context rank passes
            its share of the tokens, as `groups.context_share` cuts them.
        device: Where the attention layout lies.
    """

    _stamps = ("layout_version",)
    softcap: float | None = None  # for a module that an earlier version pickled
    choice_hook: Callable[..., Tensor] | None = None  # see `monitoring/choice_replay.py`

    def __init__(
        self,
        layout: Layout,
        num_heads: int,
        max_seq_length: int,
        causal: bool | None = None,
        *,
        dropout: float = 0.0,
        scale: float | None = None,
        softcap: float | None = None,
        backend: str = "auto",
        groups: Groups | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(layout, Layout):
            raise ConfigError(f"layout={layout!r} is not allowed: use one of moe_layers.layouts")
        validate(
            _Arguments(num_heads, max_seq_length, causal, dropout, scale, softcap, backend),
            "SparseAttention",
        )
        if causal is False and layout.unidirectional:
            raise ConfigError(
                "causal=False is not allowed on a unidirectional layout: use None or True, or "
                "give the layout attention='bidirectional'"
            )
        self.pattern, self.block = layout, layout.block
        self.num_heads, self.max_seq_length = num_heads, max_seq_length
        self._blocks = -(-max_seq_length // self.block)
        self.causal = layout.unidirectional if causal is None else causal
        self.dropout, self.scale, self.softcap, self.backend = dropout, scale, softcap, backend
        self.groups = groups or Groups()
        self._stored = self._storage(torch.empty(0, device=device))
        self.reset_parameters()
        _apply_patches()

    def _storage(self, place: Tensor) -> stored.StoredLayout:
        heads = self.num_heads if self.pattern.different_layout_per_head else 1
        return stored.StoredLayout(heads, self._blocks, self.causal, place)

    def reset_parameters(self) -> None:
        """Build the layout anew from its seed, as after `to_empty`."""
        if self._plain_state:
            self._stored.reset(self.pattern, self.num_heads)

    @property
    def _plain_state(self) -> dict[str, stored.StoredLayout]:
        """It is saved and moved like a buffer, but is none: averages of weights take those in."""
        return {} if isinstance(self.pattern, Rule) else {"layout": self._stored}

    @property
    def layout(self) -> Tensor:
        """bool [heads or 1, blocks, blocks]. For `Window` and `TopK` it is only a picture."""
        if self._plain_state:
            return self._stored.grid
        grid = self.pattern.build(self.num_heads, self._blocks)
        return grid.tril_() if self.causal else grid

    @layout.setter
    def layout(self, grid: Tensor) -> None:
        if not self._plain_state:
            raise ConfigError(f"{self.pattern} has no grid to replace: use layouts.Custom")
        self._stored.grid = grid

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_padding_mask: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        document_ids: Tensor | None = None,
        sink_logits: Tensor | None = None,
        index: Index | None = None,
        context_bounds: Sequence[int] | None = None,
    ) -> Any:
        """Attend. The result equals dense attention under the layout's mask.

        On a context rank, q, k, v and `index` have its own tokens, and "keys" in the masks and the
        bias are those of the whole sequence.

        Args:
            q: [batch, heads, queries, head_dim]. Fewer queries than keys, as with a KV cache, line
                up with the last keys.
            k: [batch, key heads, keys, head_dim]. The key heads must divide the heads.
            v: [batch, key heads, keys, any width].
            key_padding_mask: [batch, keys] bool, True on padding.
            bias: Added to the scaled scores. It broadcasts to [batch, heads, queries, keys].
            document_ids: [batch, keys]. Wherever it changes, a document begins, which sees only
                itself and starts the layout anew.
            sink_logits: [heads]. One more score in each softmax, whose value is zero.
            index: For `TopK(scorer="indexer")`, what its `Indexer` returns.
            context_bounds: From 0 to the whole length, if the context ranks share out each of
                these parts of a sequence by itself, as Megatron does with packed documents.

        Returns:
            [batch, heads, queries, the width of `v`], with zeros for a query that sees no key. With
            an `index`, an `AttentionOutput`.
        """
        operands, split, index = self._prepare(
            q, k, v, key_padding_mask, bias, document_ids, sink_logits, index, context_bounds
        )
        # A compiled graph decides a branch, where it would keep a comparison symbolic.
        if self.training and self.dropout:
            # Context ranks may have equal seeds, and must not drop the same weights.
            keys = dropout_keys.draw_keys(
                q[..., 0], rank_in(self.groups.context) * operands.k.shape[2]
            )
            operands = operands._replace(keys=keys, dropout=float(self.dropout))
        chosen = None
        if isinstance(self.pattern, TopK):
            is_dense = index is not None and index.dense
            if self.training or not is_dense:
                chosen = self._choose(self.pattern, operands, index)
            operands = operands._replace(blocks=None if is_dense else chosen)
        ops = OPS[backend_for(self.backend, operands)]
        if split is None:
            out = ops.forward(*operands)[0]
        else:
            own = operands.q, k.to(operands.q.dtype), v.to(operands.q.dtype), bias, sink_logits
            out = AttendAcrossRanks.apply(ops, split, operands, *own)
        if index is None:
            return out
        if not self.training or chosen is None or not isinstance(self.pattern, TopK):
            return AttentionOutput(out, None, None)
        groups = self._sharing_heads(q), self.groups.context
        figures = choosing.loss_and_recall(self.pattern, operands, index, chosen, *groups)
        return AttentionOutput(out, *figures)

    def choose_blocks(
        self,
        q: Tensor,
        k: Tensor,
        key_padding_mask: Tensor | None = None,
        *,
        document_ids: Tensor | None = None,
        index: Index | None = None,
    ) -> Tensor:
        """What `TopK` chooses, as `functional.selected_attention` takes it.

        `q`, `k`, `key_padding_mask`, `document_ids` and `index` are as in a call.

        Returns:
            int32 [batch, key heads, queries, `num_blocks`], counted within a document; -1 is none.
        """
        if not isinstance(self.pattern, TopK):
            raise ConfigError(f"{self.pattern} chooses nothing: read `layout`, or use TopK")
        operands, _, index = self._prepare(
            q, k, k, key_padding_mask, None, document_ids, None, index, None
        )
        return choosing.choose(self.pattern, operands, index)

    def _choose(self, pattern: TopK, operands: Operands, index: Index | None) -> Tensor:
        if self.choice_hook is None or not self.training:
            return choosing.choose(pattern, operands, index)
        return self.choice_hook(
            operands, functools.partial(choosing.choose, pattern, operands, index)
        )

    def _prepare(
        self, q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None, bias: Tensor | None,
        documents: Tensor | None, sinks: Tensor | None, index: Index | None,
        bounds: Sequence[int] | None,
    ) -> tuple[Operands, Split | None, Index | None]:  # fmt: skip
        """Check a call, and gather the keys of the other context ranks."""
        inputs.check_tensors(
            q, k, v, key_padding_mask=padding, bias=bias, document_ids=documents, sink_logits=sinks
        )
        split, tensor = self._split(q, k, bounds), self._sharing_heads(q)
        keys = k.shape[2] if split is None else split.bounds[-1]
        if keys > self.max_seq_length and documents is None:
            raise ValueError(
                f"the input has {keys} tokens: "
                f"raise max_seq_length ({self.max_seq_length}), or shorten the input"
            )
        inputs.check_extras(q, keys, padding, documents, bias, sinks)
        inputs.refuse_other_graphs(q, k, v, bias, sinks)
        choosing.check_index(index, self.pattern, q, k, size_of(tensor))
        if bias is not None and isinstance(self.pattern, TopK):
            raise ConfigError(
                "bias cannot be used with TopK: use rotary positions, or another layout"
            )
        dtype, dim, spans = compute_dtype(q), operator.index(q.shape[3]), None
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        if split is not None:
            (k, v), spans = split.gather(k, v), [bound for span in split.spans() for bound in span]
        operands = Operands(
            q, k, v, self.block, self.causal, dim**-0.5 if self.scale is None else self.scale,
            bias=bias, sinks=sinks, padding=padding, documents=ids_on_host(documents, self),
            spans=spans, first_head=q.shape[1] * rank_in(tensor), max_length=self.max_seq_length,
            softcap=float(self.softcap or 0),
        )  # fmt: skip
        own = None if index is None else choosing.own_index(index, tensor, split)
        return self._with_layout(operands), split, own

    def _with_layout(self, operands: Operands) -> Operands:
        if isinstance(pattern := self.pattern, Window):
            return operands._replace(window=pattern.size, first_tokens=pattern.first_tokens)
        if isinstance(pattern, Rule):
            return operands
        layout, side = self._stored.for_kernels(), self._blocks
        if layout.is_meta and not operands.q.is_meta:
            raise ValueError("the layout is on the meta device: call to_empty and reset_parameters")
        if self._stored.has_grid and layout.shape not in [
            (1, side, side),
            (self.num_heads, side, side),
        ]:
            raise ValueError(
                f"layout has shape {[*layout.shape]}: "
                f"it must be [1 or {self.num_heads}, {side}, {side}]"
            )
        operands = operands._replace(layout=layout.bool() if self._stored.has_grid else layout)
        # A compiled graph leaves this to the op. Otherwise backward gets the copy that forward
        # had, even if the layout has been written to since.
        if torch.compiler.is_compiling():
            return operands
        return operands._replace(layout=operands.layout_on_host())

    def _split(self, q: Tensor, k: Tensor, bounds: Sequence[int] | None) -> Split | None:
        if (ranks := size_of(self.groups.context)) == 1:
            return None
        if q.shape[2] != k.shape[2]:
            raise ConfigError(
                "a KV cache cannot be split over context-parallel ranks: decode with a module "
                "whose groups have no `context`"
            )
        length = ranks * k.shape[2]
        bounds = (0, length) if bounds is None else tuple(bounds)
        if bounds[:1] + bounds[-1:] != (0, length) or bounds != tuple(sorted(bounds)):
            raise ValueError(f"context_bounds must rise from 0 to {length}, but is {bounds}")
        split = Split(self.groups.context, bounds)
        split.spans()  # refuses a length that cannot be split, before any rank waits
        return split

    def _sharing_heads(self, q: Tensor) -> Group:
        """The ranks among which the heads are shared out, if `q` has only some."""
        heads, tensor = q.shape[1], self.groups.tensor
        if heads == self.num_heads:
            return None
        if heads * size_of(tensor) == self.num_heads:
            return tensor
        raise ValueError(
            f"q has {heads} heads: pass num_heads={self.num_heads} in dimension 1, "
            "or a tensor rank's share of them to a module that has `groups`"
        )

    @property
    def layout_version(self) -> Tensor:
        """The format, block and causal, and the numbers of a `Window` or `TopK`."""
        return stored.stamp_of(self.pattern, self.causal)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        if self._plain_state:
            destination[prefix + "layout"] = self._stored.for_state_dict()
        destination[prefix + "layout_version"] = self.layout_version

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._stored.move(fn)
        super()._apply(fn, recurse)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_stored" not in state:  # earlier versions pickled the grid, the first as a buffer
            grid = (
                self._buffers.pop("layout")
                if "layout" in self._buffers
                else vars(self).pop("layout")
            )
            assert grid is not None
            self._stored = self._storage(grid)
            self._stored.grid = grid
        _apply_patches()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool,
        missing: list[str], *rest: Any,
    ) -> None:  # fmt: skip
        key = prefix + "layout"
        stamp, grid = state_dict.pop(f"{key}_version", None), state_dict.pop(key, None)
        if stamp is not None:
            stored.check_stamp(stamp, self.pattern, self.causal, key)
        if grid is not None and self._plain_state:
            if assign := bool(metadata.get("assign_to_params_buffers")):  # ours may be on `meta`
                self._stored = self._storage(grid)
                self.reset_parameters()
            self._stored.load(grid, assign, key)
        elif stamp is None and grid is not None:
            state_dict[key] = grid  # torch reports it as unexpected
        elif self._plain_state and (stamp is None or len(stamp) == 3):
            missing.append(key)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)

    def __prepare_scriptable__(self) -> NoReturn:
        raise ConfigError("TorchScript is not supported by SparseAttention: use torch.compile")

    def extra_repr(self) -> str:
        return f"{self.pattern}, num_heads={self.num_heads}, causal={self.causal}"
