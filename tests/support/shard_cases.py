"""A model whose split experts are wrapped, renamed or made anew, on one process or on each rank."""

import copy
import io

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from moe_layers import (
    MoE,
    MoEConfig,
    clip_grad_norm_,
    load_checkpoint,
    save_checkpoint,
    sync_gradients,
)
from moe_layers.parallel.shard import shard_of
from support.parallel_cases import groups_of

CONFIG = MoEConfig(5, 6, 4, bias=True, backend="torch")


class Block(nn.Module):
    def __init__(self, groups, device=None):
        super().__init__()
        self.moe = MoE(CONFIG, groups, device=device)

    def forward(self, x):
        return x + self.moe(x).hidden


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class LowRank(nn.Module):
    """LoRA, with factors for each of this rank's experts."""

    def __init__(self, experts):
        super().__init__()
        source, own = torch.Generator().manual_seed(1), [*experts.shard.experts]
        self.a = nn.Parameter(torch.randn(4, experts.w_in.shape[1], 2, generator=source)[own] / 9)
        self.b = nn.Parameter(torch.randn(4, 2, 5, generator=source)[own] / 9)

    def forward(self, weight):
        return weight + self.a @ self.b


def _with_torch_flag(setter, block):
    setter(True)
    try:
        return block.double().float()
    finally:
        setter(False)


def _assigned(block):
    empty = Block(block.moe.groups, "meta")
    empty.load_state_dict(block.state_dict(), assign=True)
    return empty


def _emptied(block):
    state = copy.deepcopy(block.state_dict())
    block.to("meta").to_empty(device="cpu").load_state_dict(state)
    return block


def _in_a_flat_buffer(block):
    """As Megatron's DDP and fairseq's flat optimizer hold them."""
    flat = nn.utils.parameters_to_vector(block.parameters()).detach()
    nn.utils.vector_to_parameters(flat, block.parameters())
    return block


def _replaced(block):
    """As accelerate fills a model."""
    for module in block.modules():
        for name, weight in module._parameters.items():
            module._parameters[name] = weight if weight is None else nn.Parameter(weight.data)
    return block


def _wrapped_experts(block):
    block.moe.experts = torch.compile(block.moe.experts, backend="eager")
    return block


def _parametrized(block):
    parametrize.register_parametrization(block.moe.experts, "w_in", Doubled())
    parametrize.register_parametrization(block.moe.experts.out_proj, "bias", Doubled())
    return block


def _with_lora(block):
    parametrize.register_parametrization(block.moe.experts, "w_in", LowRank(block.moe.experts))
    return block


future = torch.__future__
CHANGES = {
    "to": lambda block: block.double().float(),
    "to, swapping": lambda b: _with_torch_flag(future.set_swap_module_params_on_conversion, b),
    "to, overwriting": lambda b: _with_torch_flag(
        future.set_overwrite_module_params_on_conversion, b
    ),
    "to_empty": _emptied,
    "assign": _assigned,
    "deepcopy": copy.deepcopy,
    "flat buffer": _in_a_flat_buffer,
    "replaced": _replaced,
    "checkpoint_wrapper": checkpoint_wrapper,
    "compiled": lambda block: torch.compile(block, backend="eager"),
    "compiled experts": _wrapped_experts,
    "parametrized": _parametrized,
    "lora": _with_lora,
}


def build(layout, changes, seed=0):
    torch.manual_seed(seed)
    block = Block(groups_of(*layout))
    for change in changes:
        block = CHANGES[change](block)
    return nn.Sequential(nn.Linear(5, 5), block)


def located(layout, changes):
    """Each expert parameter's pieces with their places, as the parameter alone gives them."""
    return {
        name: [(there, weight.detach()[here]) for here, there in shard_of(weight).pieces()]
        for name, weight in build(layout, changes).named_parameters()
        if ".experts." in name
    }


def train(root, layout, changes, data=1, ddp=False, seed=0):
    """Resume, take two clipped steps and save. One process is given `data` ranks' batches."""
    groups, model = groups_of(*layout), build(layout, changes, seed)
    runner = DistributedDataParallel(model) if ddp else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    first, norms = load_checkpoint(root, runner, optimizer, missing_ok=True).step, []
    for step in (first, first + 1):
        optimizer.zero_grad()
        source = torch.Generator().manual_seed(step)
        batches = torch.randn(data * groups.data_size, 9, 5, generator=source)
        # The wrapper and its names are under test here, and compiling is slow.
        with torch.compiler.set_stance("force_eager"):
            runner(batches.chunk(groups.data_size)[groups.data_rank]).square().mean().backward()
        sync_gradients(runner, groups)
        norms.append(clip_grad_norm_(runner, 0.25, groups).item())
        optimizer.step()
    save_checkpoint(root, first + 2, runner, optimizer)
    return norms


def pickled_parameter(layout):
    torch.save(build(layout, [])[1].moe.experts.w_in, file := io.BytesIO())
    return file.getvalue()


def refusal(root, layout, changes, hook=False):
    def rename_and_copy(_module, state, *_):
        state["1.first"] = state.pop("1.moe.experts.w_in").clone()

    model = build(layout, changes)
    if hook:
        model.register_state_dict_post_hook(rename_and_copy)
    try:
        save_checkpoint(root, 1, model)
    except ValueError as error:
        return str(error)
    return "nothing was refused"
