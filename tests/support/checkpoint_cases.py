"""A plain PyTorch run that saves and resumes, on one process or on each rank."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moe_layers import (
    MoE,
    MoEConfig,
    SparseAttention,
    layouts,
    load_checkpoint,
    save_checkpoint,
    sync_gradients,
    upcycle,
    update_balance,
)
from support.parallel_cases import groups_of


class Model(nn.Module):
    def __init__(self, groups, dropout=0.0, layout_seed=0):
        super().__init__()
        config = MoEConfig.from_preset(
            "deepseek_v3", 8, 6, 4, top_k=2, bias=True, dropout=dropout,
            routing={"balancing_rate": 0.02},
        )  # fmt: skip
        self.first, self.moe = nn.Linear(8, 8), MoE(config, groups)
        self.attention = SparseAttention(layouts.BigBird(seed=layout_seed), 1, 160)

    def forward(self, x):
        x = self.first(x)[:, None]
        out = self.moe(x + self.attention(x, x, x))
        return out.hidden.square().mean() + out.aux_loss


def resumable_run(root, stop, layout=(1, 1), dropout=0.0, seed=0, ddp=False, save=save_checkpoint):
    """The loss of each step up to `stop`. `seed` is forgotten when there is a checkpoint."""
    groups = groups_of(*layout)
    torch.manual_seed(seed)
    model = Model(groups, dropout, layout_seed=seed)
    runner = DistributedDataParallel(model) if ddp else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, total_iters=12)
    step, extra = load_checkpoint(root, runner, optimizer, missing_ok=True)
    if extra:
        schedule.load_state_dict(extra["schedule"])
    position, losses = extra.get("position", 0), {}
    while step < stop:
        step, position = step + 1, position + 4
        batch = torch.randn(4, 160, 8, generator=torch.Generator().manual_seed(position))
        optimizer.zero_grad()
        loss = runner(batch.chunk(groups.data_size)[groups.data_rank])
        loss.backward()
        sync_gradients(runner, groups)
        optimizer.step()
        update_balance(runner, groups)
        schedule.step()
        if dist.is_initialized():
            dist.all_reduce(loss := loss.detach() / dist.get_world_size())
        losses[step] = loss.item()
    extra = {"schedule": schedule.state_dict(), "position": position}
    save(root, step, runner, optimizer, extra, keep=2)
    return losses


def index_valued(config):
    state = MoE(config).state_dict()
    for name, tensor in state.items():
        if tensor.is_floating_point():
            state[name] = torch.arange(tensor.numel()).view_as(tensor).float()
    return state


def pass_on(config, layout, root, step):
    """Load (at step 0, make) index-valued weights, save them as the next step, and return them."""
    layer = MoE(config, groups_of(*layout))
    if step:
        load_checkpoint(root, layer)
    else:
        layer.load_state_dict(index_valued(config))
    save_checkpoint(root, step + 1, layer)
    return dict(layer.state_dict())


def refusal_of_a_factored_optimizer(root):
    layer = MoE(MoEConfig(4, 4, 4), groups_of(2, 1))
    optimizer = torch.optim.Adafactor(layer.parameters())
    layer(torch.randn(9, 4)).hidden.sum().backward()
    optimizer.step()
    try:
        save_checkpoint(root, 1, layer, optimizer)
    except ValueError as error:
        return str(error)
    return "nothing was refused"


def upcycled_output(config, layout, dense, x):
    return upcycle(MoE(config, groups_of(*layout)), *dense)(x).hidden.detach()
