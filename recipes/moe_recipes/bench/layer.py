"""The layer: SwiGLU, dropless, routing and the balance loss included."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_layers import MoE, MoEConfig
from moe_recipes.bench.layer_peers import PEERS, is_capturable
from moe_recipes.bench.race import BOUND, OURS, Contender, Report, Save, differentiating, race
from moe_recipes.bench.timing import Step


def balanced_matmuls(config: MoEConfig, tokens: int, backward: bool, **factory: Any) -> Step:
    """The bound: a balanced layer's six matmuls (two without `backward`), by `bmm` with `out=`."""
    experts = min(config.num_experts, tokens * config.top_k)
    rows, width, hidden = tokens * config.top_k // experts, config.model_dim, config.hidden_dim
    matmuls = []
    for inputs, outputs in ((width, 2 * hidden), (hidden, width)):
        x, y = (torch.randn(experts, rows, size, **factory) for size in (inputs, outputs))
        weight = torch.randn(experts, outputs, inputs, **factory)
        matmuls.append((x, weight.mT, y.clone()))
        matmuls += [(y, weight, x.clone()), (y.mT, x, weight.clone())] if backward else []
    return lambda: [torch.bmm(left, right, out=out) for left, right, out in matmuls]


@torch.no_grad()
def _skew(layer: MoE, x: Tensor) -> None:
    """Every token chooses expert 0: at k = 2, that is half of all assignments."""
    x[..., 0] = 1
    layer.router.weight[0, 0] = 5


def measure(
    config: MoEConfig,
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    rounds: int = 15,
    backward: bool = True,
    peers: Sequence[str] = tuple(PEERS),
    crowded: bool = False,
    cuda_graph: bool = False,
    save: Save | None = None,
) -> Report:
    """Time our layer, the bound, our `torch` back end and the peers, on [1, tokens, model_dim].

    Args:
        config: The layer.
        tokens: How many it is given.
        dtype: Of the weights and the input.
        device: Where all run.
        rounds: As in `race`, like `cuda_graph` and `save`.
        backward: Whether a step includes the backward pass.
        peers: Names in `PEERS`.
        crowded: Adds our layer with a skewed load: one expert that every token chooses.

    Returns:
        The report of `race`, with "shape" and "backend".
    """
    factory: dict[str, Any] = {"dtype": dtype, "device": device}
    torch.manual_seed(0)
    x = torch.randn(1, tokens, config.model_dim, **factory, requires_grad=True)
    grad = torch.randn_like(x) if backward else None
    flops = (18 if backward else 6) * tokens * config.top_k * config.model_dim * config.hidden_dim
    layer = MoE(config, **factory).train(backward)

    def copy_of_ours(backend: str) -> MoE:
        copy = MoE(dataclasses.replace(config, backend=backend), dtype=dtype, device="meta")
        copy.load_state_dict({k: v.clone() for k, v in layer.state_dict().items()}, assign=True)
        return copy.train(backward)

    def entered(module: Any, call: Callable[[Tensor], Any], x: Tensor = x) -> Contender:
        inputs = [x, *module.train(backward).parameters()]
        return Contender(differentiating(lambda: call(x), inputs, grad), flops)

    def ours(module: MoE, x: Tensor = x) -> Contender:
        return entered(module, lambda x: module(x)[:2], x)

    def with_skewed_load() -> Contender:
        module, skewed = copy_of_ours(config.backend), x.detach().clone()
        _skew(module, skewed)
        return ours(module, skewed.requires_grad_())._replace(comparable=False)

    def peer(name: str) -> Contender:
        capturable = is_capturable(name, layer.experts.w_in)
        return entered(*PEERS[name](layer))._replace(capturable=capturable)

    def bound() -> Contender:
        return Contender(balanced_matmuls(config, tokens, backward, **factory), flops, False)

    builders: dict[str, Callable[[], Contender]] = {
        OURS: lambda: ours(layer),
        BOUND: bound,
        "our torch back end": lambda: ours(copy_of_ours("torch"))._replace(capturable=False),
        **({"ours, one expert crowded": with_skewed_load} if crowded else {}),
        **{name: functools.partial(peer, name) for name in peers},
    }
    reference = copy_of_ours("torch")
    reference.router.config = config  # our own router, so that ties are broken alike
    sizes = (tokens, config.model_dim, config.hidden_dim, config.num_experts, config.top_k)
    passes = "forward + backward" if backward else "forward"
    backend = layer.experts.backend(dtype)
    title = f"layer {', '.join(map(str, sizes))}; {passes}; {str(dtype)[6:]}; {backend}"
    heading = {"title": title, "shape": sizes, "backend": backend}
    expected = ours(reference).step()
    return race(
        builders, expected, device, rounds, heading=heading, cuda_graph=cuda_graph, save=save
    )
