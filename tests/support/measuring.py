"""What a training step really holds and sends, to set beside `moe-layers plan`."""

import json

import pytest
import torch


def bytes_of(tensors):
    """Views of one buffer count once."""
    storages = (one.untyped_storage() for one in tensors if isinstance(one, torch.Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def step(model, run, layers):
    """The most that was kept for backward at once, and what the layers sent in both passes."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    live, peak, sent = {}, 0, []

    class Kept:
        def __init__(self, tensor):
            nonlocal peak
            self.tensor = tensor.detach()
            if tensor.untyped_storage().data_ptr() not in weights:
                live[id(self)] = self.tensor
                peak = max(peak, bytes_of(live.values()))

        def __del__(self):
            live.pop(id(self), None)

    hooks = [
        layer.register_forward_hook(lambda _, __, out: sent.append(2 * out.stats.bytes_sent))
        for layer in layers
    ]
    with torch.autograd.graph.saved_tensors_hooks(Kept, lambda kept: kept.tensor):
        run()
    for hook in hooks:
        hook.remove()
    return {"activations": peak, "tokens": sum(sent)}


def assert_near_the_plan(ranks, printed):
    plan = json.loads(printed[printed.index("{") :])
    (estimated,) = [row["estimated_bytes"] for row in plan["layouts"] if row["in_recipe"]]
    fullest = max(ranks, key=lambda one: one["state"] + one["activations"])
    found = fullest | {"tokens": sum(one["tokens"] for one in ranks) / len(ranks)}
    print({name: (estimated[name], found[name]) for name in found})
    for name, tolerance in (("state", 0.02), ("tokens", 0.15), ("activations", 0.25)):
        assert estimated[name] == pytest.approx(found[name], rel=tolerance), name
