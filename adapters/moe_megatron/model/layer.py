"""Our layer in the `mlp` slot of Megatron's transformer layer."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from moe_layers import Groups, Init, MoE
from moe_layers.options import ConfigError
from moe_megatron.checkpoint.sharded_state import sharded_state
from moe_megatron.compat import hooks
from moe_megatron.config.translate import layer_config
from moe_megatron.training.losses import AttachesLosses
from moe_megatron.training.main_grad import fuse_gradient_accumulation
from moe_megatron.training.step_end import StepEnd


def _groups(groups: Any) -> Groups:
    if groups.tp_ep.rank() != groups.ep.rank() * groups.expt_tp.size() + groups.expt_tp.rank():
        raise ConfigError(
            "this order of ranks is not supported: tensor-parallel ranks must be adjacent"
        )
    return Groups(
        world=groups.tp_dp_cp,
        data=groups.dp_cp,
        expert=groups.ep,
        tensor=groups.expt_tp,
        replica=groups.expt_dp,
        expert_and_tensor=groups.tp_ep,
        sequence=groups.tp_cp,
        host_averages_experts=True,
    )


def _build(config: Any, groups: Any, num_experts: int | None) -> MoE:
    settings = layer_config(config, num_experts)
    moe = MoE(settings, _groups(groups), device="meta", dtype=config.params_dtype)
    if torch.get_default_device().type != "meta":
        moe.to_empty(device="cpu" if config.use_cpu_initialization else torch.cuda.current_device())
    if config.perform_initialization:
        first, last = config.init_method, config.output_layer_init_method
        moe.reset_parameters(Init(router=first, router_bias=first, w_in=first, w_out=last))
    elif moe.router.balancing is not None:
        moe.router.balancing.reset()
    # Megatron reduces and counts gradients by these marks. Each is silently wrong if left out.
    shared_like_dense = groups.ep.size() == 1 and groups.expt_tp.size() == groups.tp.size()
    for name, weight in moe.experts.named_parameters():
        vars(weight)["allreduce"] = shared_like_dense
        tensor_parallel.set_tensor_model_parallel_attributes(weight, True, 1 + (name == "w_out"), 1)
    for weight in (*moe.router.parameters(), *(moe.shared.parameters() if moe.shared else ())):
        vars(weight)["sequence_parallel"] = config.sequence_parallel
    vars(moe.router)["frozen_expert_bias"] = False  # scripts set it where they find it
    if config.gradient_accumulation_fusion:
        fuse_gradient_accumulation(moe)
    return moe


class FusedMoELayer(AttachesLosses, MoELayer):
    """Our `MoE` as a `MoELayer`. Megatron recognises it by that base class, which is not used.

    Args:
        config: Megatron's `TransformerConfig`.
        pg_collection: Its process groups.
        num_experts: This layer's, if not `config.num_moe_experts`.
        is_mtp_layer: Whether it lies in a block for multi-token prediction.
    """

    def __init__(
        self,
        config: Any,
        pg_collection: Any,
        num_experts: int | None = None,
        is_mtp_layer: bool = False,
        **_: Any,
    ) -> None:
        MegatronModule.__init__(self, config)
        hooks.step_end(StepEnd)
        self.pg_collection, self.is_mtp_layer = pg_collection, is_mtp_layer
        self.moe = _build(config, pg_collection, num_experts)
        self.moe_layer_recompute = (
            config.recompute_granularity == "selective" and "moe" in config.recompute_modules
        )

    @property
    def router(self) -> torch.nn.Module:
        """Our router, under the name that Megatron looks for."""
        return self.moe.router

    @property
    def experts(self) -> torch.nn.Module:
        """Our experts, under the name that Megatron looks for."""
        return self.moe.experts

    def forward(
        self, hidden_states: Tensor, padding_mask: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, None]:
        """Run the layer. In training, the auxiliary losses ride on the output's gradient.

        Args:
            hidden_states: [sequence, batch, hidden]
            padding_mask: [batch, sequence], True on padding.

        Returns:
            The output, shaped like `hidden_states`, and None in place of a bias.
        """
        tensor_ranks = self.pg_collection.tp
        if (
            padding_mask is not None
            and padding_mask.shape[1] == len(hidden_states) * tensor_ranks.size()
        ):
            # Megatron cuts it for sequence parallelism on the first pipeline stage alone.
            padding_mask = padding_mask.tensor_split(tensor_ranks.size(), 1)[tensor_ranks.rank()]

        def run(x: Tensor) -> Tensor:
            out = self.moe(x.transpose(0, 1), None if padding_mask is None else padding_mask.bool())
            hidden = out.hidden.transpose(0, 1).contiguous()
            # Under recompute only the second pass has gradients, so everything counts once.
            return (
                self.attach_losses(hidden, out)
                if self.training and torch.is_grad_enabled()
                else hidden
            )

        # Megatron's checkpoint gives the weights no gradient unless its input needs one.
        if self.moe_layer_recompute and self.training and hidden_states.requires_grad:
            return tensor_parallel.checkpoint(run, False, hidden_states), None
        return run(hidden_states), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """The layer under the keys of Megatron's own. `sharded_state` has the arguments."""
        return sharded_state(self.moe, self.pg_collection, prefix, sharded_offsets, metadata)
