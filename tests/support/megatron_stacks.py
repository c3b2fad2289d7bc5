"""Models that our pretrain script does not build, for the workers of `megatron_cases`.

The specs here are what a user would write: Megatron's own modules, none from Transformer Engine.
"""

import dataclasses
import importlib
import pkgutil
from unittest import mock

from support import megatron_cases as cases

# isort: split
import torch
from megatron.core.models import backends
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt import experimental_attention_variant_module_specs as experimental
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.transformer_layer import TransformerLayer

import moe_megatron
from moe_megatron.compat import hooks
from moe_megatron.model import swap
from moe_megatron.pretrain import setup

IS_NEW = "hybrid" in hooks.HYBRID_SPECS
_MOE = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=4, moe_grouped_gemm=False)


def _layer(module=TransformerLayer, **slots):
    return ModuleSpec(module, submodules=dataclasses.replace(_MOE.submodules, **slots))


class HalvedLayer(TransformerLayer):
    def forward(self, *arguments, **options):
        hidden, context = super().forward(*arguments, **options)
        return hidden / 2, context


class OwnMoE(MoELayer):
    pass


def _with_own_moe():
    stock = _MOE.submodules.mlp
    if isinstance(stock, ModuleSpec):
        return _layer(mlp=dataclasses.replace(stock, module=OwnMoE))
    return _layer(mlp=type(stock)(OwnMoE, **stock.keywords))


def _hybrid_stack():
    stock = importlib.import_module(hooks.HYBRID_SPECS).mamba_stack_spec
    nothing = {"sharded_state_dict_keys_map": {}}
    no_mixer = dataclasses.asdict(type(_MOE.submodules)())
    layers = {
        "attention_layer": _layer(
            pre_mlp_layernorm=IdentityOp, mlp=IdentityOp, mlp_bda=no_mixer["mlp_bda"], **nothing
        ),
        "moe_layer": _layer(
            stock.submodules.moe_layer.module, input_layernorm=IdentityOp,
            self_attention=IdentityOp, self_attn_bda=no_mixer["self_attn_bda"], **nothing,
        ),
    }  # fmt: skip
    if not IS_NEW:  # its last norm is always Transformer Engine's
        return ModuleSpec(
            stock.module, {"post_layer_norm": False}, type(stock.submodules)(**layers)
        )
    prediction = mtp.MultiTokenPredictionBlockSubmodules(
        [mtp.get_mtp_layer_spec_for_backend(None, backends.LocalSpecProvider())]
    )
    layers["mtp_block_spec"] = ModuleSpec(mtp.MultiTokenPredictionBlock, submodules=prediction)
    submodules = type(stock.submodules)(**layers, final_norm=WrappedTorchNorm)
    return ModuleSpec(stock.module, submodules=submodules)


OWN_LAYER, OWN_MOE, HYBRID = _layer(HalvedLayer), _with_own_moe(), _hybrid_stack()
DENSE = gpt_layer_specs.get_gpt_layer_local_spec()


def _hybrid(pattern, spec, args, config):
    config.is_hybrid_model = True
    named = "hybrid_layer_pattern" if IS_NEW else "hybrid_override_pattern"
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return pkgutil.resolve_name(hooks.HYBRID_MODEL)(
        config, spec, args.vocab_size, args.seq_length, position_embedding_type="rope",
        pre_process=groups.pp.rank() == 0, post_process=groups.pp.rank() == groups.pp.size() - 1,
        pg_collection=groups, **{named: pattern},
    )  # fmt: skip


def _as_the_stock_script(spec, args, config):
    """0.16's makes the spec of multi-token prediction without --spec, and 0.21's from it."""
    prediction = None
    if config.mtp_num_layers:
        source = spec if IS_NEW else gpt_layer_specs.get_gpt_decoder_layer_specs(config, False)[-1]
        prediction = gpt_layer_specs.get_gpt_mtp_block_spec(config, source, False)
    return GPTModel(
        config, spec, args.vocab_size, args.seq_length, position_embedding_type="rope",
        mtp_block_spec=prediction,
    )  # fmt: skip


class _LocalBackend(backends.LocalSpecProvider):
    """Megatron builds Qwen3-Next from Transformer Engine's linear layers. These stand in."""

    def column_parallel_layer_norm_linear(self):
        return ColumnParallelLinear


def _builder(stack):
    def build(args, config, vp_stage=None):
        setup.seed_everything(args.seed)
        ours = moe_megatron.layer_spec if args.spec else None
        if "*" in stack:
            return _hybrid(stack, ours or HYBRID, args, config)
        if stack == "own layer":
            return _as_the_stock_script(ours or OWN_LAYER, args, config)
        if stack == "own function":
            spec = moe_megatron.with_our_layers(OWN_LAYER) if ours else OWN_LAYER
            return GPTModel(config, spec, args.vocab_size, args.seq_length)
        stock = gpt_layer_specs.get_gpt_decoder_block_spec(config, False)
        return _as_the_stock_script(ours or stock, args, config)

    return mock.patch.object(setup, "build_gpt", build)


def with_stack(stack, case, *arguments, base=None, **options):
    """One of `megatron_cases` on another model. `stack` is a hybrid pattern, or names a builder."""
    variables = {"MOE_MEGATRON_BASE_SPEC": f"{__name__}:{base}"} if base else {}
    with _builder(stack), mock.patch.dict("os.environ", variables):
        return getattr(cases, case)(*arguments, **options)


def qwen3_next(flags, steps):
    gated_delta_net = importlib.import_module("megatron.core.ssm.gated_delta_net.common")
    local = {"_get_backend_spec_provider": lambda config: _LocalBackend()}
    local["_get_self_attention_module_spec"] = lambda **_: dataclasses.replace(
        _MOE.submodules.self_attention, metainfo={"fuse_input_layernorm": False}
    )
    # It computes with torch alone, and still asks for its kernels' library.
    with mock.patch.multiple(experimental, **local), mock.patch.object(gated_delta_net, "HAVE_FLA"):
        return cases.beside_megatrons_own(
            flags, steps, deterministic_mode=True, gdn_kernel_backend="torch"
        )


def layers_of_the_stock_stack():
    """For each kind of layer in Megatron's own hybrid spec: whether it is ours, and has experts."""
    stock = importlib.import_module(hooks.HYBRID_SPECS).mamba_stack_spec
    swapped = vars(moe_megatron.with_our_layers(stock).submodules)
    assert not swap.is_swapped(stock)
    return {
        kind: (swap.is_swapped(spec), any(swap.is_moe(one.submodules.mlp) for one in layers))
        for kind, spec in swapped.items()
        if (layers := swap.layers_in(spec))
    }


def layers_of_a_bare_block(flags):
    config = cases.start(flags).config
    block = TransformerBlock(config, moe_megatron.layer_spec)
    return [type(layer.mlp).__name__ for layer in block.layers]


def biases_and_logs(flags, steps):
    """The records, the balancing biases by layer, and Megatron's per-layer log over all ranks."""
    run = cases.start(f"{flags} {cases.SPEC}")
    records = [run.train_step() for _ in range(steps)]
    rows = run.config.num_layers + (run.config.mtp_num_layers or 0)
    logged = cases._logged_losses().get("load_balancing_loss", torch.zeros(rows))
    torch.distributed.all_reduce(logged)
    biases = {layer.log_index: layer.router.balancing.bias for layer in run.moe_layers}
    return records, biases, logged
