"""What other MoE layers gave when they were run: see `fixtures/README.md`."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from support.oracle import assert_close
from support.processes import FIXTURES


def cases_of(peer):
    with safe_open(FIXTURES / f"routers_{peer}.safetensors", "pt") as file:
        return json.loads(file.metadata()["cases"])


def recorded(peer, case):
    tensors = load_file(FIXTURES / f"routers_{peer}.safetensors")
    own = {key.partition("/")[2]: t for key, t in tensors.items() if key.startswith(f"{case}/")}
    weights = {key[7:]: own.pop(key) for key in list(own) if key.startswith("weight/")}
    return weights, tensors["x"], tensors["grad"], own


def results(layer, x, grad):
    x = x.clone().requires_grad_()
    out = layer(x)
    ((out.hidden * grad).sum() + out.balance_loss).backward()
    gradients = {f"grad/{name}": p.grad for name, p in layer.named_parameters()}
    return {"y": out.hidden, "loss": out.balance_loss, "grad/x": x.grad, **gradients}, out


def assert_equals_peer(layer, peer, case):
    """Returns the share of the choices that was dropped."""
    weights, x, grad, expected = recorded(peer, case)
    layer.load_state_dict(weights)
    found, out = results(layer, x, grad)
    assert_close(found, expected, 1e-5)
    assert torch.isfinite(out.aux_loss)
    return out.stats.dropped.item()
