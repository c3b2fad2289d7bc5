"""A run is asked to save and stop through a file, which reaches the ranks on every node."""

from pathlib import Path

import torch
import torch.distributed as dist


def stop_requested(path: Path | None) -> bool:
    """Return whether the file `path` exists, as rank 0 sees it. Every rank must call it."""
    if path is None or not dist.is_initialized():
        return path is not None and path.exists()
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    answer = torch.tensor(int(dist.get_rank() == 0 and path.exists()), device=device)
    dist.broadcast(answer, 0)
    return bool(answer)
