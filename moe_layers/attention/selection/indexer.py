"""The indexer: a small attention that learns to say which blocks the real one should read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layers.kernels.precision import at_least_fp32
from moe_layers.options import ConfigError, option, validate


@dataclass(frozen=True)
class _Arguments:
    model_dim: int = option(help="the input's width", at_least=1)
    num_heads: int = option(help="the attention's key-value heads", at_least=1)
    head_dim: int = option(help="of the index queries and keys", at_least=1)
    pool: int = option(help="keys that are scored as one", at_least=1)
    dense_steps: int = option(help="steps of the dense stage", at_least=0)
    skip_forced: bool = option(help="whether the loss leaves out the forced blocks")
    eps: float = option(help="of the norms", above=0)


class Index(NamedTuple):
    """What an `Indexer` gives to `SparseAttention`."""

    queries: Tensor  # [batch, key-value heads, tokens, head_dim]
    keys: Tensor  # [batch, 1, tokens, head_dim]. With a KV cache, put the earlier ones in front.
    pool: int = 1
    dense: bool = False  # whether the attention sees every key while the indexer learns
    skip_forced: bool = False


class Indexer(nn.Module):
    """Scores blocks for `layouts.TopK(scorer="indexer")`, as MiniMax's does.

    Each key-value head has an index query, and all share one index key. Both are RMS-normalised.
    It learns from the attention's `loss` alone, and no gradient passes through it to its input.

    Args:
        model_dim: The input's width.
        num_heads: The attention's key-value heads, over all ranks. Every rank holds them all.
        head_dim: The width of the index queries and keys.
        pool: How many neighbouring keys are averaged, and scored as one. It must divide the block.
        dense_steps: For so many steps the attention is dense. `advance_indexers` counts them.
        skip_forced: Whether the loss leaves out the local and global blocks, which always count.
            The indexer then learns only what it has to decide, and does so sooner.
        eps: Of the norms.
        device: Where the weights lie.
        dtype: The weights' dtype.
    """

    step: Tensor

    def __init__(
        self,
        model_dim: int,
        num_heads: int,
        head_dim: int,
        *,
        pool: int = 1,
        dense_steps: int = 0,
        skip_forced: bool = False,
        eps: float = 1e-6,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        arguments = _Arguments(model_dim, num_heads, head_dim, pool, dense_steps, skip_forced, eps)
        validate(arguments, "Indexer")
        self.num_heads, self.head_dim, self.pool = num_heads, head_dim, pool
        self.dense_steps, self.skip_forced, self.eps = dense_steps, skip_forced, eps
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.q_weight = nn.Parameter(torch.empty(num_heads * head_dim, model_dim, **factory))
        self.k_weight = nn.Parameter(torch.empty(head_dim, model_dim, **factory))
        self.q_gain = nn.Parameter(torch.empty(head_dim, **factory))
        self.k_gain = nn.Parameter(torch.empty(head_dim, **factory))
        self.register_buffer("step", torch.empty(1, dtype=torch.long, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start from random weights, at step 0."""
        for weight in (self.q_weight, self.k_weight):
            nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
        nn.init.ones_(self.q_gain)
        nn.init.ones_(self.k_gain)
        self.set_step(0)

    @torch.no_grad()
    def start_from(self, q_weight: Tensor, k_weight: Tensor) -> None:
        """Start from the means of an attention's own projections, which already know what it reads.

        Args:
            q_weight: [heads x head_dim, model_dim], whole. A group of heads gives an index query.
            k_weight: [key-value heads x head_dim, model_dim], whole.
        """
        rows, width = self.q_weight.shape
        fits = q_weight.shape[1:] == (width,) and len(q_weight) and not len(q_weight) % rows
        if not fits or k_weight.shape != (rows, width):
            raise ConfigError(
                f"weights of shapes {[*q_weight.shape]} and {[*k_weight.shape]} do not fit an "
                f"indexer with {self.num_heads} heads of {self.head_dim} over {width} inputs: give "
                "it the attention's key-value heads and head_dim, and pass whole weights"
            )
        by_head = (self.num_heads, -1, self.head_dim, width)
        self.q_weight.copy_(q_weight.float().reshape(by_head).mean(1).flatten(0, 1))
        self.k_weight.copy_(k_weight.float().reshape(by_head).mean((0, 1)))

    def set_step(self, step: int) -> None:
        """Say that it has trained for `step` optimizer steps, which decides `is_dense`."""
        self.step.fill_(step)
        self._note(step)

    def _note(self, step: int) -> None:
        """A copy on the host, so that a call reads nothing back from a GPU."""
        self._steps, self._is_dense = step, step < self.dense_steps
        self._noted = self._state_of_step()

    def _state_of_step(self) -> tuple[int, int]:
        return id(self.step), 0 if self.step.is_inference() else self.step._version

    def _follow_the_buffer(self) -> None:
        """DDP, an average of weights, or a loader may have written to it."""
        if torch.compiler.is_compiling() or self.step.is_meta:
            return
        if self.step.is_cpu or self._noted != self._state_of_step():
            self._note(int(self.step))

    @property
    def steps_taken(self) -> int:
        """For how many optimizer steps it has trained."""
        self._follow_the_buffer()
        return self._steps

    @property
    def is_dense(self) -> bool:
        """Whether it is in the dense stage."""
        self._follow_the_buffer()
        return self._is_dense

    def forward(self, x: Tensor, rotate: Callable[[Tensor], Tensor] | None = None) -> Index:
        """Index some tokens.

        Args:
            x: [batch, tokens, model_dim]: what the attention's projections are given.
            rotate: The model's rotary embedding, for a tensor [batch, heads, tokens, head_dim].

        Returns:
            The `index` of `SparseAttention`.
        """
        if x.dim() != 3 or x.shape[2] != self.q_weight.shape[1]:
            raise ValueError(
                f"x has shape {[*x.shape]}: pass [batch, tokens, {self.q_weight.shape[1]}]"
            )
        found = []
        for weight, gain in ((self.q_weight, self.q_gain), (self.k_weight, self.k_gain)):
            heads = F.linear(x.detach(), weight).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            precise = heads.to(at_least_fp32(heads.dtype))
            normed = (F.rms_norm(precise, (self.head_dim,), eps=self.eps) * gain).to(heads.dtype)
            found.append(normed if rotate is None else rotate(normed))
        return Index(found[0], found[1], self.pool, self.is_dense, self.skip_forced)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._follow_the_buffer()  # a compiled graph would not

    def extra_repr(self) -> str:
        sizes = f"{self.q_weight.shape[1]}, num_heads={self.num_heads}, head_dim={self.head_dim}"
        return f"{sizes}, pool={self.pool}, dense_steps={self.dense_steps}"
