"""What the core's distributed tests run on every rank."""

import contextlib
import copy
import functools
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from moe_layers import (
    Groups,
    MoE,
    MoEConfig,
    SparseAttention,
    clip_grad_norm_,
    sync_gradients,
    update_balance,
)
from moe_layers.training import averaging
from support.dispatcher_cases import by_stages
from support.oracle import make_layer

groups_of = functools.cache(Groups.create)


class Model(nn.Module):
    """Two MoE layers between dense ones. Returns the task's loss and the routers'."""

    def __init__(self, config, groups, recompute=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(5, config.model_dim), nn.Linear(config.model_dim, 1)
        self.layers = nn.ModuleList()  # filled after it is attached, which DDP must survive
        self.layers.extend(make_layer(config, groups) for _ in range(2))
        self.recompute = recompute

    def forward(self, x, padding):
        def block(layer, x):
            out = layer(x, padding)
            return x + out.hidden, out.aux_loss

        x, aux_loss = self.first(x), 0
        for layer in self.layers:
            x, loss = (
                checkpoint(block, layer, x, use_reentrant=False)
                if self.recompute
                else block(layer, x)
            )
            aux_loss = aux_loss + loss
        return self.last(x).square().sum() / 20, aux_loss


def batch(data_rank, number, tokens):
    source = torch.Generator().manual_seed(100 * number + data_rank)
    count = tokens[(data_rank + number) % len(tokens)]
    return torch.randn(count, 5, generator=source), torch.rand(count, generator=source) < 0.2


def train(
    config, layout=None, *, data=None, tokens=(23, 9, 14, 30), steps=1, accumulate=1, ddp=False,
    sync_often=False, recompute=False, task_weight=1, prepare=None,
):  # fmt: skip
    """On `layout`; or without one, on one process that is given the batches of `data` ranks."""
    groups = groups_of(*layout) if layout else None
    model = Model(config, groups, recompute)
    if prepare:
        globals()[prepare](model)
    start = copy.deepcopy(model.state_dict())
    runner = DistributedDataParallel(model) if ddp else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    shares = [groups.data_rank] if groups else range(data)
    for step in range(steps):
        optimizer.zero_grad()
        for number in range(step * accumulate, (step + 1) * accumulate):
            waits = ddp and (number + 1) % accumulate
            for share in shares:
                with runner.no_sync() if waits else contextlib.nullcontext():
                    task, aux_loss = runner(*batch(share, number, tokens))
                    ((task_weight * task + aux_loss) / len(shares)).backward()
            if sync_often:
                sync_gradients(runner, groups)
        sync_gradients(runner, groups)
        if step == 0:
            gradients = {name: p.grad.clone() for name, p in model.named_parameters()}
            whole = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
            norm = clip_grad_norm_(runner, 0.1, groups) if groups else whole
            if not groups:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        update_balance(runner)
    weights = {name: t.detach() for name, t in (*model.named_parameters(), *model.named_buffers())}
    return {"start": start, "gradients": gradients, "norm": norm, "weights": weights}


def all_to_expert_0(model):
    for layer in model.layers:
        layer.router.bias.data[0] = 6


def weights_when_seeded_by_rank(config, layout):
    drawn = []
    torch.manual_seed(dist.get_rank())
    layer = MoE(config, groups_of(*layout), init=lambda w: drawn.append(w.normal_().numel()))
    return dict(layer.state_dict()), sum(drawn)


def noisy_outputs(config):
    """Of tensor ranks that were seeded differently."""
    torch.manual_seed(0)
    layer, x = make_layer(config, groups_of(1, 2)), torch.randn(40, config.model_dim)
    torch.manual_seed(dist.get_rank())
    out = layer(x)
    return {"hidden": out.hidden, "loss": out.aux_loss, "experts": out.route.experts}


def global_loss_gradient(config, batches):
    groups = groups_of(2, 1)
    torch.manual_seed(0)
    layer = make_layer(config, groups)
    layer(batches[groups.data_rank]).aux_loss.backward()
    sync_gradients(layer, groups)
    return layer.router.weight.grad


def refusal(config, expert, tensor, different_tokens=False):
    try:
        layer = MoE(config, Groups.create(expert, tensor))
        layer(torch.full((3, config.model_dim), float(different_tokens and dist.get_rank())))
    except ValueError as error:
        return str(error)
    return "nothing was refused"


def traffic(config, layout, dtype=None):
    """Every all-to-all of one forward pass, the reads of the host, and the statistics."""
    layer = make_layer(config, groups_of(*layout))
    x = torch.randn(
        40, config.model_dim, generator=torch.Generator().manual_seed(layer.groups.data_rank)
    )
    layer(x)
    reads = []
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sends,
        mock.patch.object(torch.Tensor, "cpu", lambda tensor: reads.append(1) or tensor),
        torch.autocast("cpu", dtype, enabled=dtype is not None),
    ):
        out = layer(x)
    messages = [
        (call.args[1].dtype, call.args[1].shape[1], call.args[3]) for call in sends.call_args_list
    ]
    stats = {"bytes": out.stats.bytes_sent, "seconds": out.stats.exchange_seconds}
    return {"messages": messages, "reads": len(reads), "experts": out.route.experts} | stats


def order_of_work(config, layout, staged=False):
    """The order in which one forward and backward pass sends tokens, waits, and runs experts."""
    layer, events = make_layer(config, groups_of(*layout)), []
    send = dist.all_to_all_single

    def sending(into, rows, *rest, **options):
        work = send(into, rows, *rest, **options)
        if rows.shape[1] != config.model_dim:
            return work
        events.append("send")
        return SimpleNamespace(wait=lambda: events.append("wait") or work.wait())

    def working(name, module, inputs, output):
        events.append(name)
        output.register_hook(lambda _: events.append(name))

    layer.experts.register_forward_hook(functools.partial(working, "work"))
    if layer.shared:
        layer.shared.expert.register_forward_hook(functools.partial(working, "shared"))
    with mock.patch.object(dist, "all_to_all_single", sending):
        x = torch.randn(30, config.model_dim)
        (by_stages(layer, [x])[0] if staged else layer(x)).hidden.sum().backward()
    return " ".join(events)


def norm_of_known_gradients():
    layer = MoE(MoEConfig(1, 1, 2, 1, activation="relu"), groups := groups_of(2, 1))
    layer.experts.w_in.grad = torch.full((1, 1, 1), [20**0.5, 10.0][dist.get_rank() % 2])
    return clip_grad_norm_(layer, 1.0, groups).item(), layer.experts.w_in.grad.item()


def with_a_frozen_router_and_an_empty_rank():
    layer = MoE(MoEConfig(4, 4, 4), groups_of(dist.get_world_size(), 1))
    layer.router.requires_grad_(False)
    x = torch.randn(9, 4, requires_grad=True) if dist.get_rank() else torch.empty(0, 4)
    layer(x).hidden.sum().backward()
    return x.grad


def mixed_gradients():
    rank, model = dist.get_rank(), nn.Module()
    dtypes = [torch.float32, torch.bfloat16, torch.float32, torch.float16, torch.float64] * 2
    model.dense = nn.ParameterList(torch.zeros(6, 4, dtype=dtype).T for dtype in dtypes)
    model.sparse, model.sometimes_sparse = (nn.Embedding(9, 2, sparse=True) for _ in range(2))
    model.rare, model.unused = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    loss = sum(((rank + 1) * p * torch.arange(6)).sum() for p in model.dense)
    loss = loss + model.sometimes_sparse(torch.tensor([rank])).sum()
    if rank:
        loss = loss + model.sparse(torch.arange(rank)).sum()
    else:
        loss = loss + model.rare.sum() + model.sometimes_sparse.weight.sum()
    loss.backward()
    with (
        mock.patch.object(averaging, "BUCKET_BYTES", 200),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reductions,
    ):
        sync_gradients(model, groups_of(1, 1))
    gradients = {name: copy.deepcopy(p.grad) for name, p in model.named_parameters()}
    return gradients, reductions.call_count, clip_grad_norm_(model, 1.0, groups_of(1, 1))


def load_into(config, layout, state):
    layer = MoE(config, groups_of(*layout))
    try:
        layer.load_state_dict(state)
    except ValueError as error:
        return str(error)
    return dict(copy.deepcopy(layer).state_dict())


def attend_with_own_heads(layout, tensors):
    torch.manual_seed(rank := dist.get_rank())
    attention = SparseAttention(layout, 4, 256, groups=groups_of(1, 2))
    return attention.layout, attention(*(tensor.chunk(2, 1)[rank] for tensor in tensors.values()))


def with_a_loss_scaler():
    """Rank 1's experts overflow in the first step."""
    model = Model(MoEConfig(4, 4, 4), groups := groups_of(2, 1))
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
    for step in range(2):
        optimizer.zero_grad()
        scaler.scale(sum(model(*batch(groups.data_rank, step, (9,))))).backward()
        if (step, dist.get_rank()) == (0, 1):
            model.layers[0].experts.w_in.grad[1, 2, 3] = torch.inf
        sync_gradients(model, groups)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), model.first.weight.detach()


def with_a_head_that_one_rank_uses():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.moe, self.head = MoE(MoEConfig(4, 4, 4), groups_of(2, 1)), nn.Linear(4, 4)

        def forward(self, x):
            hidden = self.moe(x).hidden
            return hidden if dist.get_rank() else self.head(hidden)

    model = DistributedDataParallel(Branching(), find_unused_parameters=True, bucket_cap_mb=1e-6)
    model(torch.randn(9, 4)).sum().backward()
    return model.module.head.weight.grad
