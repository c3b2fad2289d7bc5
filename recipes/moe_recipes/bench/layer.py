"""The layer: SwiGLU, dropless, routing and the balance loss included."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_layers import MoE, MoEConfig
from moe_recipes.bench.layer_peers import PEERS
from moe_recipes.bench.race import BOUND, OURS, Contender, Step, differentiating, race


def bare_products(config: MoEConfig, tokens: int, backward: bool, **factory: Any) -> Step:
    """The six (or two) matrix products of a balanced layer, by `bmm` into existing buffers."""
    experts = min(config.num_experts, tokens * config.top_k)
    rows, width, hidden = tokens * config.top_k // experts, config.model_dim, config.hidden_dim
    products = []
    for inputs, outputs in ((width, 2 * hidden), (hidden, width)):
        x, y = (torch.randn(experts, rows, size, **factory) for size in (inputs, outputs))
        weight = torch.randn(experts, outputs, inputs, **factory)
        products.append((x, weight.mT, y.clone()))
        products += [(y, weight, x.clone()), (y.mT, x, weight.clone())] if backward else []
    return lambda: [torch.bmm(left, right, out=out) for left, right, out in products]


@torch.no_grad()
def _crowd(layer: MoE, x: Tensor) -> None:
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
) -> dict[str, Any]:
    """`crowded` adds our layer with one expert that every token chooses."""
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

    def with_a_crowd() -> Contender:
        module, skewed = copy_of_ours(config.backend), x.detach().clone()
        _crowd(module, skewed)
        return ours(module, skewed.requires_grad_())._replace(comparable=False)

    builders: dict[str, Callable[[], Contender]] = {
        OURS: lambda: ours(layer),
        BOUND: lambda: Contender(bare_products(config, tokens, backward, **factory), flops, False),
        "our torch back end": lambda: ours(copy_of_ours("torch")),
        **({"ours, one expert crowded": with_a_crowd} if crowded else {}),
        **{name: functools.partial(lambda n: entered(*PEERS[n](layer)), name) for name in peers},
    }
    reference = copy_of_ours("torch")
    reference.router.config = config  # our own router, so that no tie is settled otherwise
    report = race(builders, ours(reference).step(), device, rounds)
    sizes = (tokens, config.model_dim, config.hidden_dim, config.num_experts, config.top_k)
    passes = "forward + backward" if backward else "forward"
    title = f"layer {', '.join(map(str, sizes))}; {passes}; {str(dtype)[6:]}"
    return {"title": f"{title}; {layer.experts.backend(dtype)}", "shape": sizes} | report
