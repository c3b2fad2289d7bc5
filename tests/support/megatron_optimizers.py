"""Cases with Megatron's other optimizers and wrappers, for the workers of `megatron_cases`."""

from unittest import mock

from support.megatron_cases import SPEC, stacked, start

# isort: split
import torch
from megatron.core import distributed, optimizer
from megatron.core.distributed.fsdp.src.megatron_fsdp import MegatronFSDP
from megatron.core.optimizer import layer_wise_optimizer, muon

from moe_layers.compat.imports import overlay
from moe_megatron.pretrain import setup
from moe_megatron.training import optimizers

IS_OLD = hasattr(muon, "_get_param_groups")


def _gather_unequal_sizes(parts, own, group, async_op=False):
    """The layer-wise optimizer needs it of `all_gather`. NCCL can, and gloo cannot."""
    parts[group.rank()].copy_(own)
    for rank, part in enumerate(parts):
        torch.distributed.broadcast(part, group=group, group_src=rank)


def _show(module, **collectives):
    module.torch = overlay(module.torch, distributed=overlay(torch.distributed, **collectives))


_show(
    layer_wise_optimizer if IS_OLD else distributed.param_gather, all_gather=_gather_unequal_sizes
)


def _start(flags, name, **settings):
    """Our script's run, with the optimizer that the stock script builds for `--optimizer name`."""

    def build(config, chunks):
        vars(config).update(settings, optimizer=name, muon_fp32_matmul_prec="highest")
        if IS_OLD and "muon" in name:
            layer_wise = name == "dist_muon"
            return muon.get_megatron_muon_optimizer(
                config, chunks, layer_wise_distributed_optimizer=layer_wise
            )
        return optimizer.get_megatron_optimizer(config, chunks)

    def wrap(config, reduction, model):
        if IS_OLD or name != "dist_muon":
            return distributed.DistributedDataParallel(config, reduction, model)
        lay_out = layer_wise_optimizer.configure_ddp_for_layer_wise_optimizer(
            [model], reduction, use_layer_wise_distributed_optimizer=True
        )
        ranks = torch.distributed.get_world_size()
        replicas = ranks // config.expert_model_parallel_size
        layout = lay_out(
            list(model.parameters()),
            None,
            ranks,
            reduction,
            expert_data_parallel_world_size=replicas,
        )
        return distributed.DistributedDataParallel(
            config, reduction, model, full_param_layout=layout
        )

    with mock.patch.multiple(setup, get_megatron_optimizer=build, DistributedDataParallel=wrap):
        return start(flags)


def updates_beside_megatrons_own(flags, steps=2, **settings):
    """How far each weight of the MoE layers moves, from one start: in Megatron's, then in ours."""
    results, before = [], None
    for spec in ("", SPEC):
        run = _start(f"{flags} {spec}", "muon", **settings)
        named = dict(run.model.named_parameters())
        before = before or stacked({key: one.detach().clone() for key, one in named.items()})
        for key, weight in named.items() if spec else ():
            weight.data.copy_(before[key])
        run.optimizer.reload_model_params()
        for _ in range(steps):
            run.train_step()
        after = stacked(named)
        results.append({k: one.detach() - before[k] for k, one in after.items() if ".mlp." in k})
    return results


def train(flags, name, steps, as_version_0_1=False):
    """The losses. It saves at the end if there is a `--save`."""
    is_stacked = (lambda _: False) if as_version_0_1 else optimizers._is_stacked
    with mock.patch.object(optimizers, "_is_stacked", is_stacked):
        run = _start(f"{flags} {SPEC}", name)
    losses = [run.train_step()["loss"] for _ in range(steps)]
    if run.args.save:
        run.save()
    return losses


def optimizer_refusal(flags, **settings):
    run, config = start(flags), optimizer.OptimizerConfig(lr=0.1)
    vars(config).update(settings)
    try:
        optimizer._get_param_groups([run.model], config, {})
    except ValueError as error:
        return str(error)
    return "nothing was refused"


def fsdp_refusals(flags):
    """Of the stock script's two wrappers, and of Megatron-FSDP used by itself."""
    run, messages = start(flags), []
    given = {"config": run.config, "ddp_config": run.model.ddp_config, "module": run.model.module}
    for wrap in (
        lambda: distributed.FullyShardedDataParallel(**given),
        lambda: distributed.TorchFullyShardedDataParallel(*given.values()),
        lambda: MegatronFSDP(run.model.module, None),
    ):
        try:
            wrap()
        except Exception as error:
            messages.append(str(error))
    return messages
