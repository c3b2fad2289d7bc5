"""The attention module."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_layers.attention.inputs import check_inputs
from moe_layers.attention.patterns import Layout
from moe_layers.compat.ddp import attention_layouts_under_ddp
from moe_layers.compat.state_dicts import stamps_in_set_state_dict
from moe_layers.config import BACKENDS
from moe_layers.kernels import dropout as dropout_keys
from moe_layers.kernels.exporting import exporting
from moe_layers.kernels.ops.attention import attend, choose_backend
from moe_layers.kernels.ops.derivatives import refuse_transforms
from moe_layers.kernels.plans.snapshot import on_host
from moe_layers.kernels.precision import compute_dtype
from moe_layers.options import ConfigError, option, validate
from moe_layers.parallel.groups import Groups, rank_in, size_of
from moe_layers.stamp import FORMAT_VERSION


@dataclass(frozen=True)
class _Arguments:
    num_heads: int = option(help="query heads, over all ranks", at_least=1)
    max_seq_length: int = option(help="the longest sequence or document", at_least=1)
    causal: bool | None = option(help="whether later tokens are hidden")
    dropout: float = option(help="on the attention's weights", at_least=0, below=1)
    scale: float | None = option(help="of the scores")
    backend: str = option(help="the kernels", choices=BACKENDS)


def _apply_patches() -> None:
    attention_layouts_under_ddp()
    stamps_in_set_state_dict()


class SparseAttention(nn.Module):
    """Softmax attention over the blocks that a layout allows.

    Args:
        layout: One of `moe_layers.layouts`.
        num_heads: Query heads, over all ranks.
        max_seq_length: The longest sequence or document.
        causal: None follows the layout's direction. True makes any layout causal, to the token.
        dropout: The rate of dropout on the attention weights, in training.
        scale: The factor on the scores; by default `head_dim ** -0.5`.
        backend: `auto`, `triton`, `cpp` or `torch`.
        groups: With them, a tensor rank that passes its share of the heads gets those heads'
            attention layouts.
        device: Where the attention layout lies.
    """

    # The layout is saved and moved like a buffer, but is none: averages of weights take those in.
    layout: Tensor
    _plain_state, _stamps = ("layout",), ("layout_version",)

    def __init__(
        self,
        layout: Layout,
        num_heads: int,
        max_seq_length: int,
        causal: bool | None = None,
        *,
        dropout: float = 0.0,
        scale: float | None = None,
        backend: str = "auto",
        groups: Groups | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(layout, Layout):
            raise ConfigError(f"layout={layout!r} is not allowed: use one of moe_layers.layouts")
        validate(
            _Arguments(num_heads, max_seq_length, causal, dropout, scale, backend),
            "SparseAttention",
        )
        if causal is False and layout.unidirectional:
            raise ConfigError(
                "causal=False is not allowed on a unidirectional layout: use None or True"
            )
        self.pattern, self.block = layout, layout.block
        self.num_heads, self.max_seq_length = num_heads, max_seq_length
        self._blocks = -(-max_seq_length // self.block)
        self.causal = layout.unidirectional if causal is None else causal
        self.dropout, self.scale, self.backend = dropout, scale, backend
        self.groups = groups or Groups()
        self.layout = torch.empty(0, device=device)
        self.reset_parameters()
        _apply_patches()

    def reset_parameters(self) -> None:
        """Build the layout anew from its seed, as after `to_empty`."""
        layout = self.pattern.build(self.num_heads, self._blocks)
        self.layout = (layout.tril_() if self.causal else layout).to(self.layout.device)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_padding_mask: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        document_ids: Tensor | None = None,
    ) -> Tensor:
        """Attend. The result equals dense attention under the layout's mask.

        Args:
            q: [batch, heads, queries, head_dim]. Fewer queries than keys, as with a KV cache, line
                up with the last keys.
            k: [batch, key heads, keys, head_dim]. The key heads must divide the heads.
            v: Shaped like `k`.
            key_padding_mask: [batch, keys] bool, True on padding.
            bias: Added to the scaled scores. It broadcasts to [batch, heads, queries, keys].
            document_ids: [batch, keys]. Wherever it changes, a document begins, which sees only
                itself and starts the layout anew.

        Returns:
            [batch, heads, queries, head_dim], with zeros for a query that sees no key.
        """
        check_inputs(q, k, v, key_padding_mask, bias, document_ids, self.max_seq_length)
        refuse_transforms((q, k, v, bias))
        if exporting():
            raise ConfigError("SparseAttention cannot be exported: ONNX has no operator for it")
        dtype = compute_dtype(q)
        # A compiled graph decides a branch, where it would keep a comparison symbolic.
        rate, drops = (self.dropout, True) if self.training and self.dropout else (0.0, False)
        if self.layout.shape not in [
            (heads, self._blocks, self._blocks) for heads in (1, self.num_heads)
        ]:
            raise ValueError(
                f"layout has shape {[*self.layout.shape]}: "
                f"it must be [1 or {self.num_heads}, {self._blocks}, {self._blocks}]"
            )
        layout, dim = self.layout, operator.index(q.shape[3])
        # A compiled graph leaves this to the op. Otherwise backward gets the copy that forward
        # had, even if the layout has been written to since.
        if not torch.compiler.is_compiling():
            layout = on_host(layout, q.shape[2], k.shape[2], self.block, document_ids is not None)
        variant = (self.block, dim, self.causal, bias is not None, drops)
        return attend(
            choose_backend(self.backend, q.device, dtype, *variant),
            q.to(dtype), k.to(dtype), v.to(dtype), bias, key_padding_mask,
            dropout_keys.draw_keys(q[..., 0]) if drops else None,
            layout, document_ids, self._first_head(q.shape[1]), self.block, self.max_seq_length,
            self.causal, dim**-0.5 if self.scale is None else self.scale, rate,
        )  # fmt: skip

    def _first_head(self, heads: int) -> int:
        tensor = self.groups.tensor
        if heads == self.num_heads:
            return 0
        if heads * size_of(tensor) == self.num_heads:
            return heads * rank_in(tensor)
        raise ValueError(
            f"q has {heads} heads: pass num_heads={self.num_heads} in dimension 1, "
            "or a tensor rank's share of them to a module that has `groups`"
        )

    @property
    def layout_version(self) -> Tensor:
        """The format, block and causal: without them, a saved layout means something else."""
        return torch.tensor(
            [FORMAT_VERSION, self.block, self.causal], dtype=torch.int32, device="cpu"
        )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        destination[prefix + "layout"] = self.layout
        destination[prefix + "layout_version"] = self.layout_version

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.layout = fn(self.layout)
        super()._apply(fn, recurse)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "layout" in self._buffers:  # as version 0.1 pickled it
            vars(self)["layout"] = self._buffers.pop("layout")
        _apply_patches()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool,
        missing: list[str], *rest: Any,
    ) -> None:  # fmt: skip
        version, block, causal = state_dict.pop(
            prefix + "layout_version", self.layout_version
        ).tolist()
        if version > FORMAT_VERSION:
            raise ConfigError(f"{prefix}layout was saved in format {version}: upgrade moe-layers")
        if (block, causal) != (self.block, self.causal):
            raise ConfigError(
                f"{prefix}layout was saved with block={block} and causal={bool(causal)}, and here "
                f"they are {self.block} and {self.causal}: use the checkpoint's"
            )
        saved = state_dict.pop(prefix + "layout", None)
        if saved is not None and saved.shape == (1, *self.layout.shape[1:]):
            saved = saved.expand_as(self.layout)
        if saved is not None and saved.shape != self.layout.shape:
            raise ConfigError(
                f"{prefix}layout is {[*self.layout.shape]} here and {[*saved.shape]} in "
                "the checkpoint: "
                "use its block, max_seq_length, num_heads and different_layout_per_head"
            )
        if saved is None:
            missing.append(prefix + "layout")
        elif metadata.get("assign_to_params_buffers"):
            self.layout = saved.bool().contiguous()
        else:
            self.layout.copy_(saved)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)

    def extra_repr(self) -> str:
        return f"{self.pattern}, num_heads={self.num_heads}, causal={self.causal}"
