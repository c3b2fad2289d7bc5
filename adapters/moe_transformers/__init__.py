"""The transformers plugin. Importing it registers `moe_layers` for experts and attention."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from moe_transformers.compat import hooks
from moe_transformers.model import experts
from moe_transformers.model.attention import attending, layouts, loading, masks
from moe_transformers.model.attention.layouts import set_attention_layout
from moe_transformers.training import callback
from moe_transformers.training.indexer_losses import indexer_metrics

__all__ = ["indexer_metrics", "set_attention_layout"]

ExpertsInterface.register(layouts.IMPLEMENTATION, experts.run_experts)
AttentionInterface.register(layouts.IMPLEMENTATION, attending.attend)
AttentionMaskInterface.register(layouts.IMPLEMENTATION, masks.describe_mask)
hooks.layouts_from_config(layouts.build_from_config)
hooks.layouts_from_checkpoint(loading.OWN_TENSORS, loading.take_tensor, loading.while_finishing)
hooks.layouts_from_meta(loading.while_initialising)
hooks.indexers_in_trainer(callback.callbacks_for)
