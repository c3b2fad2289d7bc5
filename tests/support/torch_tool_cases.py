"""torch's own tools for clipping, sharding and saving, on the model of `wrapper_cases`."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import clip_grad_norm_

from moe_layers import (
    Groups,
    MoE,
    MoEConfig,
    fully_shard,
    save_checkpoint,
    sync_gradients,
    update_balance,
)
from moe_layers.parallel.dtensors import local_of
from support import wrapper_cases as cases

TOKENS = torch.randint(11, (4, 1, 18), generator=torch.Generator().manual_seed(0))


def _backward(model):
    for tokens in (own := TOKENS.chunk(dist.get_world_size())[dist.get_rank()]):
        (model(tokens) / len(own)).backward()


def _refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)
    return "nothing was refused"


def clipped_by_torch(layout, wrappers):
    def clip(model, max_norm, _):
        return local_of(clip_grad_norm_(model.parameters(), max_norm))

    with mock.patch.object(cases, "clip_grad_norm_", clip):
        return cases.train(layout, wrappers)


def refusals_of_mixing():
    model, groups, _ = cases.build((2, 1), [])
    _backward(model)
    experts = [*model.blocks[0].moe.experts.parameters()]

    def zero(group=None):
        ZeroRedundancyOptimizer(experts, torch.optim.SGD, group)

    return [
        _refusal(zero),
        _refusal(lambda: PeriodicModelAverager(1).average_parameters(model.parameters())),
        _refusal(lambda: clip_grad_norm_(model.parameters(), 1, norm_type=1)),
        _refusal(lambda: zero(groups.replica)),
    ]


def bias_without_groups(wrapper):
    """The layers know nothing of the ranks. Only torch's wrapper does."""
    torch.manual_seed(0)
    bare = cases.Model(Groups())
    if wrapper is None:
        for tokens in TOKENS:
            bare(tokens).backward()
        update_balance(bare)
    else:
        _backward(model := cases.WRAPPERS[wrapper](bare, None))
        update_balance(model)
    return bare.blocks[0].moe.router.balancing.bias


def _two_blocks(groups):
    torch.manual_seed(0)
    model = cases.Model(groups, depth=2)
    return model, *(block.moe for block in model.blocks)


def gradients_with_shared_experts(layout):
    model, first, second = _two_blocks(groups := cases.groups_for(layout))
    second.experts = first.experts
    if dist.is_initialized():
        fully_shard(model, groups)
    return cases.step(model, groups, torch.optim.SGD(model.parameters()), 0)[0]


def refusal_of_one_shared_weight():
    model, first, second = _two_blocks(groups := cases.groups_for((2, 1)))
    second.experts.w_in = first.experts.w_in
    return _refusal(lambda: fully_shard(model, groups))


def gradients_divided_by(layout, factor):
    model, groups, _ = cases.build(layout, ["FSDP"])
    for module in (*model.blocks, model):
        module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
        module.set_gradient_divide_factor(factor)
    _backward(model)
    sync_gradients(model, groups)
    return cases.located(model, lambda tensor: tensor.grad)


def save_the_old_way(root):
    model = cases.build((2, 1), [])[0]
    state = model.state_dict()
    dcp.save_state_dict(state, dcp.FileSystemWriter(root))
    return _refusal(lambda: dcp.save({"both": (state, 3)}, checkpoint_id=root / "tuple"))


def _layer(seed=0, **options):
    torch.manual_seed(seed)
    return MoE(MoEConfig(8, 6, 4), cases.groups_for((2, 1)), **options)


def refusals_of_extra(root):
    layer, sharded = _layer(), _layer()
    fully_shard(sharded, sharded.groups)
    layer(torch.randn(9, 8)).hidden.sum().backward()
    (second := torch.optim.AdamW(layer.experts.parameters())).step()
    by_hand = {name: weight.detach().clone() for name, weight in layer.named_parameters()}
    extras = [copy.deepcopy(one.state_dict()) for one in (layer, sharded)]
    return [
        _refusal(lambda extra=extra: save_checkpoint(root, 1, layer, extra={"more": extra}))
        for extra in (*extras, second.state_dict(), by_hand)
    ], _refusal(lambda: dcp.save(by_hand, checkpoint_id=root))


def nested_moments(root):
    """Our refusal, and whether torch's functions give each rank its own back."""
    layer = _layer()
    optimizer, weight = torch.optim.SGD(layer.parameters(), 0.1), layer.experts.w_in
    optimizer.state[weight]["moments"] = [weight.detach() * 2]
    refusal = _refusal(lambda: save_checkpoint(root / "ours", 1, layer, optimizer))
    dcp.save({"optimizer": optimizer}, checkpoint_id=root / "torchs")
    optimizer.state[weight]["moments"][0].zero_()
    dcp.load({"optimizer": optimizer}, checkpoint_id=root / "torchs")
    return refusal, torch.equal(optimizer.state[weight]["moments"][0], weight * 2)


def load_what_rank_0_saved_alone(root):
    layer = _layer()
    if dist.get_rank() == 0:
        dcp.save(layer.state_dict(), checkpoint_id=root, no_dist=True)
    dist.barrier()
    try:
        dcp.load(layer.state_dict(), checkpoint_id=root)
    except dcp.CheckpointException as error:
        return str(error)
    return "nothing was refused"


def clipped_under_both_kinds_of_fsdp():
    def shard(model, groups):
        fully_shard(model.blocks[0], groups)
        return fsdp.fully_shard(model)

    with mock.patch.dict(cases.WRAPPERS, both=shard):
        return clipped_by_torch((2, 1), ["both"])
