"""`--document-ends`: packed documents do not see each other, and each starts at position 0.

The documents' numbers reach a layer in place of its causal mask. So they are among the arguments
that activation checkpointing keeps.
"""

import functools
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models.transformer import TransformerDecoderBase
from fairseq.modules import MultiheadAttention
from torch import Tensor

from moe_fairseq.config import flags
from moe_fairseq.model.stacks import Stack
from moe_layers.options import ConfigError

_KEY = "moe_documents"  # in the KV cache, where fairseq passes no mask
_PADDING = -1
_documents: ContextVar[Tensor] = ContextVar(_KEY)


def documents_in(attn_mask: Tensor | None, state: dict[str, Any] | None) -> Tensor:
    """Each key's document, [batch, keys], from an attention's `attn_mask` and its cache `state`."""
    if (found := attn_mask if state is None else state[_KEY]["ids"]) is None:
        raise ConfigError("--full-context-alignment cannot be used with --document-ends: drop one")
    return found


class DocumentAttention(MultiheadAttention):
    """Dense causal self-attention within each document. Made from a stock module."""

    def forward(
        self,
        query: Tensor,
        *,
        incremental_state: dict[str, Any] | None = None,
        attn_mask: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Attend from `query`, [time, batch, width]. Padding counts as a document of its own.

        Returns:
            The output, shaped like `query`, and None in place of the weights.
        """
        documents = documents_in(attn_mask, incremental_state)
        q, k, v = (
            project(query).unflatten(2, (self.num_heads, -1)).permute(1, 2, 0, 3)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if incremental_state is None:
            seen = (documents[:, :, None] == documents[:, None]).tril()
        else:
            seen = documents[:, -1:, None] == documents[:, None]
            if cache := self._get_input_buffer(incremental_state):
                k, v = torch.cat([cache["prev_key"], k], 2), torch.cat([cache["prev_value"], v], 2)
            self._set_input_buffer(incremental_state, {"prev_key": k, "prev_value": v})
        drops = self.training or self.dropout_module.apply_during_inference
        out = F.scaled_dot_product_attention(q, k, v, seen[:, None], self.dropout_module.p * drops)
        return self.out_proj(out.permute(2, 0, 1, 3).flatten(2)), None


class MasksDocuments:
    """Comes first among a decoder's bases."""

    document_ends: tuple[int, ...]
    padding_idx: int

    def extract_features_scriptable(
        self, tokens: Tensor, encoder_out: Any = None, incremental_state: Any = None,
        *arguments: Any, **options: Any,
    ) -> Any:  # fmt: skip
        """As the stock method. With a cache too, `tokens` are the whole sequences so far."""
        is_end = torch.stack([tokens == end for end in self.document_ends]).long().sum(0)
        documents = (is_end.cumsum(1) - is_end).masked_fill(tokens == self.padding_idx, _PADDING)
        if incremental_state is not None:
            incremental_state[_KEY] = {"ids": documents}
        token = _documents.set(documents)
        try:
            stock = super().extract_features_scriptable  # type: ignore[misc]
            return stock(tokens, encoder_out, incremental_state, *arguments, **options)
        finally:
            _documents.reset(token)

    def buffered_future_mask(self, _: Tensor) -> Tensor:
        """What each layer gets as its mask: the tokens' documents, [batch, time]."""
        return _documents.get()


def _one_document(embedding: Any, arguments: tuple[Any, ...], _: Any) -> tuple[Any, Any]:
    """Asks for positions 0, 1, 2 and so on: a sinusoidal embedding takes none of the caller's."""
    return (torch.full_like(arguments[0][:1], embedding.padding_idx + 1),), {}


def _restart(_: Any, __: Any, table: Tensor) -> Tensor:
    documents = _documents.get()
    real, own = (documents != _PADDING).long(), documents.clamp(min=0)
    lengths = torch.zeros_like(own).scatter_add(1, own, real)
    positions = real.cumsum(1) - 1 - (lengths.cumsum(1) - lengths).gather(1, own)
    return F.embedding(positions * real, table[0]) * real[..., None]


@functools.cache
def _masking(stock: type) -> type:
    return type(f"Masked{stock.__name__}", (MasksDocuments, stock), {"__module__": __name__})


def _ends(given: str, decoder: Any) -> tuple[int, ...]:
    size, words = decoder.embed_tokens.num_embeddings, [one.strip() for one in given.split(",")]
    if not all(x.isdecimal() and decoder.padding_idx != int(x) < size for x in words):
        raise ConfigError(
            f"--document-ends {given} is not allowed: use indices into the dictionary, below "
            f"{size} and other than padding, separated by commas. That of </s> is 2"
        )
    return tuple({int(word) for word in words})


def mask_documents(stacks: list[Stack], args: Any) -> None:
    """Change a language model in place, if its flags ask for it.

    Args:
        stacks: The model's, whose attention is sparse already where it should be.
        args: Its flags, as a Namespace or a hydra config.
    """
    if (given := flags.read(args, "document_ends")) is None:
        return
    decoder, attentions = stacks[0].owner, [one.self_attn for one in stacks[0].layers.values()]
    if len(stacks) > 1 or not isinstance(decoder, TransformerDecoderBase):
        raise ConfigError("--document-ends is for fairseq's transformer_lm: leave it out")
    for other in ("cross_self_attention", "character_embeddings", "decoder_xformers_att_config"):
        if flags.read(args, other):
            raise ConfigError(f"{flags.flag(other)} cannot be used with --document-ends: drop one")
    for attention in attentions:
        if type(attention) is MultiheadAttention and attention.bias_k is None:
            attention.__class__ = DocumentAttention
        elif hasattr(attention, "masks_documents"):
            attention.masks_documents = True
        else:
            raise ConfigError("--document-ends needs the plain MultiheadAttention: leave it out")
    decoder.document_ends = _ends(str(given), decoder)
    stock: type = type(decoder)
    decoder.__class__ = _masking(stock)
    if decoder.embed_positions is not None:
        decoder.embed_positions.register_forward_pre_hook(_one_document, with_kwargs=True)
        decoder.embed_positions.register_forward_hook(_restart)
