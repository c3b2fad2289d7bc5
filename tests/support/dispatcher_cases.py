"""What the ranks run to try dispatchers."""

import re

import torch

from moe_layers import Exchange, Groups, MoEConfig, sync_gradients
from moe_layers.parallel.dispatch import Traffic
from support.oracle import make_layer
from support.processes import ROOT

CONFIG = MoEConfig(12, 8, 4, bias=True, exchange=Exchange(chunks=2))


def all_gather_of_the_docs():
    section = (ROOT / "docs/extending.md").read_text().partition("## A dispatcher")[2]
    exec(re.search("```python\n(.*?)```", section, re.S)[1], names := {})
    return names["AllGather"]


def by_stages(layer, batches):
    """As a host would, with two microbatches in flight together."""
    routes = [layer.router(x) for x in batches]
    chunks = [
        layer.dispatcher.prepare(x, route.experts, route.scores, Traffic(x.device))
        for x, route in zip(batches, routes, strict=True)
    ]
    interleaved = [chunk for pair in zip(*chunks, strict=True) for chunk in pair]
    for chunk in interleaved:
        chunk.start_dispatch()
    for chunk in interleaved:
        chunk.start_combine(layer.experts(*chunk.finish_dispatch(), dtype=torch.float32))
    return torch.stack([torch.cat([chunk.finish_combine() for chunk in own]) for own in chunks])


def results(way=None):
    """Without a `way`, those of one process with all ranks' tokens."""
    groups = Groups.create(expert=2) if way else None
    torch.manual_seed(0)
    dispatcher = all_gather_of_the_docs()(CONFIG, groups) if way == "outside" else None
    layer = make_layer(CONFIG, groups, dispatcher=dispatcher)
    x = torch.randn(2, 2, 9, 12)
    x = (x[groups.data_rank] if way else x).requires_grad_()
    y = by_stages(layer, x) if way == "by stages" else layer(x).hidden
    (y.square().sum() / (1 if way else 2)).backward()
    sync_gradients(layer, groups)
    gradients = {name: weight.grad for name, weight in layer.named_parameters()}
    return {"y": y.detach(), "x": x.grad * (1 if way else 2)} | gradients
