"""fairseq's self-attention, with its own projections and KV cache, on our sparse kernels."""

from typing import Any

import torch
from fairseq.modules import MultiheadAttention
from torch import Tensor

from moe_fairseq.compat import hooks
from moe_fairseq.config import flags
from moe_fairseq.model.attention import indexer_losses
from moe_fairseq.model.attention.documents import documents_in
from moe_layers import Index, Indexer, SparseAttention
from moe_layers.kernels.plans.documents import once_per_batch
from moe_layers.options import ConfigError


class SparseSelfAttention(MultiheadAttention):
    """Made from a stock module by `make_sparse`. Activations are [time, batch, width]."""

    sparse: SparseAttention
    indexer: Indexer
    indexer_loss_weight: float | None = None  # None without an indexer
    masks_documents = False

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        incremental_state: dict[str, Any] | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        """Attend over the attention layout.

        Args:
            query: [time, batch, width]. It gives the keys and values too.
            key: Unused.
            value: Unused.
            key_padding_mask: [batch, time], True on padding.
            incremental_state: fairseq's KV cache, during generation.
            need_weights: Must be False.
            attn_mask: Any tensor asks for causal attention; its values are not read, unless they
                are the tokens' documents.

        Returns:
            The output, [time, batch, width], and None in place of the weights.
        """
        # A decoder's only mask hides the future; it passes none to see the whole target.
        asks_for_causal = attn_mask is not None or incremental_state is not None
        if need_weights or asks_for_causal != self.sparse.causal:
            raise ConfigError(
                "sparse attention gives no weights and takes no mask of its own, so it cannot "
                "serve --full-context-alignment or an encoder's attn_mask"
            )
        q, k, v = (
            project(query).unflatten(2, (self.num_heads, -1)).permute(1, 2, 0, 3)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        padding = None if key_padding_mask is None else key_padding_mask.bool()
        weight = self.indexer_loss_weight
        index = None if weight is None else self.indexer(query.transpose(0, 1))
        if incremental_state is not None:
            k, v, padding, index = self._with_cache(incremental_state, k, v, padding, index)
        self.sparse.training = self.training or self.dropout_module.apply_during_inference
        if self.masks_documents:
            documents: Tensor | None = documents_in(attn_mask, incremental_state)
        else:
            documents = _started(padding, self)
        out = self.sparse(q, k, v, padding, document_ids=documents, index=index)
        if weight is not None:
            out = indexer_losses.attach(out, weight)
        return self.out_proj(out.permute(2, 0, 1, 3).flatten(2)), None

    def _with_cache(
        self,
        state: dict[str, Any],
        k: Tensor,
        v: Tensor,
        padding: Tensor | None,
        index: Index | None,
    ) -> tuple[Tensor, Tensor, Tensor | None, Index | None]:
        """Extend the KV cache, under the stock names so that beam search can reorder it."""
        cache = self._get_input_buffer(state)
        if "prev_key" in cache:
            k, v = torch.cat([cache["prev_key"], k], 2), torch.cat([cache["prev_value"], v], 2)
        before = cache.get("prev_key_padding_mask")
        padding = self._append_prev_key_padding_mask(padding, before, len(k), k.shape[2], False)
        kept = {"prev_key": k, "prev_value": v, "prev_key_padding_mask": padding}
        if index is not None:
            earlier = [cache["prev_index_key"]] if "prev_index_key" in cache else []
            index = index._replace(keys=torch.cat([*earlier, index.keys], 2))
            kept["prev_index_key"] = index.keys
        self._set_input_buffer(state, kept)
        return k, v, None if padding is None else padding.bool(), index

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """What a dense checkpoint lacks starts anew, an indexer from that checkpoint's weights."""
        for name, stored in self.sparse._plain_state.items():
            if (key := f"{prefix}sparse.{name}") not in state_dict:
                state_dict[key] = stored.for_state_dict()
        if self.indexer_loss_weight is not None and f"{prefix}indexer.step" not in state_dict:
            weights = [state_dict.get(f"{prefix}{name}_proj.weight") for name in "qk"]
            if weights[0] is not None and weights[1] is not None:
                self.indexer.start_from(weights[0], weights[1])
                state_dict |= self.indexer.state_dict(prefix=f"{prefix}indexer.")
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _started(padding: Tensor | None, layer: object) -> Tensor | None:
    """Padding on the left is a document of its own: the layout starts at the first real token."""
    if padding is None:
        return None
    return once_per_batch(padding, "started", lambda: (~padding).cumsum(1) > 0, layer)


def _add_indexer(attention: Any, settings: Any) -> None:
    with torch.random.fork_rng([]):  # the other weights stay as they were
        attention.indexer = Indexer(
            attention.embed_dim,
            attention.num_heads,
            attention.head_dim,
            **settings.indexer_options(),
        )
    attention.indexer.start_from(attention.q_proj.weight, attention.k_proj.weight)
    attention.indexer_loss_weight = settings.loss_weight


def make_sparse(stack: Any, name: str, args: Any) -> None:
    """Turn the self-attention of the layers that the flags select into ours, in place.

    Args:
        stack: The encoder or the decoder.
        name: "encoder" or "decoder".
        args: The model's flags, as a Namespace or a hydra config.
    """
    settings, cfg, causal = flags.attention_settings(args, name), stack.cfg, name == "decoder"
    if settings is None:
        return
    refused = [
        "cross_self_attention",
        "base_layers",
        f"{name}_xformers_att_config",
        f"{name}_layers_to_keep",
    ]
    for other in refused:
        if flags.read(args, other):
            raise ConfigError(
                f"{flags.flag(other)} cannot be used with --sparse-attention: drop one"
            )
    longest = cfg.max_target_positions if causal else cfg.max_source_positions
    chosen = settings.layers_of(len(stack.layers))
    for index in chosen:
        attention = stack.layers[index].self_attn
        attention.__class__ = SparseSelfAttention
        attention.sparse = SparseAttention(
            settings.layout(index, causal),
            attention.num_heads,
            settings.max_seq_length or longest,
            causal,
            dropout=attention.dropout_module.p,
            backend=settings.backend,
        )
        if settings.scorer == "indexer":
            _add_indexer(attention, settings)
    if settings.max_seq_length:  # so that fairseq's own limits on lengths protect the run
        limit = "max_target_positions" if causal else "max_source_positions"
        setattr(stack, limit, min(longest, settings.max_seq_length))
    if causal and len({*chosen}) == len(stack.layers) and flags.read(args, "document_ends") is None:
        hooks.no_future_mask(stack)
