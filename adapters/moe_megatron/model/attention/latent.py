"""Megatron's latent attention on its own linear layers, under tensor parallelism."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.multi_latent_attention import MLASelfAttention


class LatentSelfAttention(MLASelfAttention):
    """`MLASelfAttention` for a column-parallel `linear_kv_down_proj`.

    All heads share the rotary part of the key. Megatron gathers it from the tensor ranks, and
    passes back only the gradient of each rank's own heads. This sums it over the ranks.
    """

    def get_query_key_value_tensors(self, *arguments: Any, **options: Any) -> Any:
        """Takes and returns what Megatron's does."""
        query, key, *rest = super().get_query_key_value_tensors(*arguments, **options)
        if key.requires_grad:
            key.register_hook(self._sum_rotary_gradient)
        return query, key, *rest

    def _sum_rotary_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """The heads' gradients are added up next, so the first may carry the other ranks'."""
        width, gradient = self.config.qk_head_dim, gradient.clone()
        rotary = gradient[..., width:]
        total = tensor_parallel.reduce_from_tensor_model_parallel_region(
            rotary.sum(-2), group=self.pg_collection.tp
        )
        rotary.zero_()[..., 0, :] = total
        return gradient
