"""What each of `moe-layers doctor`'s two ranks runs: a real all-to-all, against one process."""

import json

import torch
import torch.distributed as dist

from moe_layers import Groups, MoE, MoEConfig


def main() -> None:
    """Compare an expert-parallel layer with an unsplit one, and print the error as JSON."""
    backend = "nccl" if torch.cuda.device_count() >= 2 else "gloo"
    dist.init_process_group(backend)
    rank = dist.get_rank()
    device = torch.device(f"cuda:{rank}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    results = []
    for groups in (None, Groups.create(expert=2)):
        torch.manual_seed(0)
        layer = MoE(MoEConfig(16, 16, 4, backend="torch"), groups).to(device)
        x = torch.randn(2, 32, 16)[rank].to(device).requires_grad_()
        out = layer(x)
        out.hidden.square().sum().backward()
        assert x.grad is not None
        results.append(torch.stack([out.hidden.detach(), x.grad]))
    error = float((results[1] - results[0]).norm() / results[0].norm())
    if not error < 1e-3 or not out.stats.bytes_sent:
        raise RuntimeError(f"the exchanged result is off by {error:.1e}")
    print("result:", json.dumps({"backend": backend, "error": error}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
