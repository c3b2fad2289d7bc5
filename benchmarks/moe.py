"""Time the layer beside transformers' `grouped_mm` experts and the bare matrix products.

Forward and backward, routing included, SwiGLU, dropless. The contenders take turns, so that a
noisy machine slows them alike.
"""

import argparse
import platform
import statistics
import time

import torch

from moe_layers import MoE, MoEConfig

# tokens, model_dim, hidden_dim, experts, k
SHAPES = {"coarse": (2048, 512, 1024, 8, 2), "fine": (2048, 512, 128, 64, 8)}
BOUND = "bare products"


def bare_products(tokens, width, hidden, experts, k, **factory):
    """The six matrix products of a perfectly balanced layer, by `bmm` into existing buffers."""
    rows = tokens * k // experts
    products = []
    for inputs, outputs in ((width, 2 * hidden), (hidden, width)):
        x, y = (torch.randn(experts, rows, size, **factory) for size in (inputs, outputs))
        weight = torch.randn(experts, outputs, inputs, **factory)
        products += [(x, weight.mT, y.clone()), (y, weight, x.clone()), (y.mT, x, weight.clone())]

    def run():
        for left, right, out in products:
            torch.bmm(left, right, out=out)

    return run


def transformers_twin(layer):
    """Qwen3-MoE's block, with the same weights. None when transformers is not installed."""
    try:
        from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen
    except ImportError:
        return None
    ours = layer.config
    config = qwen.Qwen3MoeConfig(
        hidden_size=ours.model_dim,
        moe_intermediate_size=ours.hidden_dim,
        num_experts=ours.num_experts,
        num_experts_per_tok=ours.top_k,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )
    block = qwen.Qwen3MoeSparseMoeBlock(config).to(layer.router.weight)
    block.load_state_dict(
        {
            "gate.weight": layer.router.weight,
            "experts.gate_up_proj": layer.experts.w_in,
            "experts.down_proj": layer.experts.w_out,
        }
    )
    return block


def training_step(module, x, grad):
    def run():
        module.zero_grad()
        x.grad = None
        out = module(x)
        hidden = getattr(out, "hidden", out)
        hidden.backward(grad)
        return torch.cat([hidden.detach(), x.grad]).float()

    return run


def contenders(shape, **factory):
    x = torch.randn(1, shape[0], shape[1], **factory, requires_grad=True)
    modules = {}
    for backend in ("triton" if x.is_cuda else "cpp", "torch"):
        torch.manual_seed(0)
        modules[f"moe-layers {backend}"] = MoE(MoEConfig(*shape[1:], backend=backend), **factory)
    if twin := transformers_twin(modules["moe-layers torch"]):
        modules["transformers grouped_mm"] = twin
    grad = torch.randn_like(x)
    steps = {name: training_step(module, x, grad) for name, module in modules.items()}
    # In a half dtype transformers routes in that dtype, so a few tokens go elsewhere.
    tolerance, expected = 1e-4 if x.dtype == torch.float32 else 0.2, steps["moe-layers torch"]()
    for name, step in steps.items():
        error = (step() - expected).norm() / expected.norm()
        if not error < tolerance:
            raise SystemExit(f"{name} is off by {error:.2g}, so timing it would mean nothing")
    return {BOUND: bare_products(*shape, **factory), **steps}


def time_in_turns(steps, rounds, device):
    seconds = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            torch.get_device_module(device).synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}  # the first round warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=5, metavar=("T", "MODEL", "HIDDEN", "E", "K"))
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    cuda = args.device.startswith("cuda")
    cpu = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name() if cuda else f"{cpu}, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {args.dtype}, {hardware}\n")
    print("| shape | contender | median ms | range | x bare products |\n|---|---|---|---|---|")
    for label, shape in ({"yours": args.shape} if args.shape else SHAPES).items():
        steps = contenders(shape, device=args.device, dtype=getattr(torch, args.dtype))
        seconds = time_in_turns(steps, args.rounds, args.device)
        for name, times in seconds.items():
            median = statistics.median(times)
            spread = f"{min(times) * 1e3:.0f}-{max(times) * 1e3:.0f}"
            ratio = median / statistics.median(seconds[BOUND])
            print(f"| {label} | {name} | {median * 1e3:.1f} | {spread} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
