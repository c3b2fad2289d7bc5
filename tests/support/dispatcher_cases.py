"""What the ranks run to try dispatchers."""

import dataclasses
import re

import torch

from moe_layers import Exchange, Groups, MoEConfig, sync_gradients
from support.oracle import make_layer
from support.processes import ROOT
from support.routings import DETERMINISTIC

CONFIG = MoEConfig(12, 8, 4, bias=True, exchange=Exchange(chunks=2))


def all_gather_of_the_docs():
    section = (ROOT / "docs/extending.md").read_text().partition("## A dispatcher")[2]
    exec(re.search("```python\n(.*?)```", section, re.S)[1], names := {})
    return names["AllGather"]


def by_stages(layer, batches):
    """As a host would, with two microbatches in flight together."""
    calls = [layer.start(x) for x in batches]
    chunks = [(call, chunk) for call in calls for chunk in call.chunks]
    for _, chunk in chunks:
        chunk.start_dispatch()
    for call, chunk in chunks:
        chunk.start_combine(call.run_experts(chunk.finish_dispatch()))
    return [call.finish(torch.cat([one.finish_combine() for one in call.chunks])) for call in calls]


def staged_and_whole(name, expert, tensor):
    groups, found = Groups.create(expert, tensor), []
    config = dataclasses.replace(DETERMINISTIC[name], exchange=CONFIG.exchange)
    for run in (by_stages, lambda layer, batches: [*map(layer, batches)]):
        torch.manual_seed(0)
        layer = make_layer(config, groups)
        x = torch.randn(2, 2, 9, 12)[groups.data_rank].requires_grad_()
        outputs = run(layer, x)
        sum(out.hidden.square().sum() + out.aux_loss for out in outputs).backward()
        gradients = {name: weight.grad for name, weight in layer.named_parameters()}
        found.append({"y": outputs[1].hidden.detach(), "x": x.grad} | gradients)
    return found


def results(way=None):
    """Without a `way`, those of one process with all ranks' tokens."""
    groups = Groups.create(expert=2) if way else None
    torch.manual_seed(0)
    dispatcher = all_gather_of_the_docs()(CONFIG, groups) if way == "outside" else None
    layer = make_layer(CONFIG, groups, dispatcher=dispatcher)
    x = torch.randn(2, 2, 9, 12)
    x = (x[groups.data_rank] if way else x).requires_grad_()
    outputs = by_stages(layer, x) if way == "by stages" else map(layer, x)
    y = torch.stack([out.hidden for out in outputs])
    (y.square().sum() / (1 if way else 2)).backward()
    sync_gradients(layer, groups)
    gradients = {name: weight.grad for name, weight in layer.named_parameters()}
    return {"y": y.detach(), "x": x.grad * (1 if way else 2)} | gradients
