"""The environment in which a bare checkout works as if it were installed."""

import os
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# These would change what is measured, or make every step compile torch's Python anew.
_DROPPED = ("MOE_LAYERS_TUNE", "PYTHONDONTWRITEBYTECODE", "TRITON_INTERPRET")


def carried_packages(scratch: Path) -> Path:
    """Where the wheels are unpacked."""
    return scratch / "packages"


def environment(scratch: Path) -> dict[str, str]:
    """Write the hosts' entry points and fairseq's import hook into `scratch`, an empty folder.

    Returns:
        The variables of every step.
    """
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (metadata := scratch / "site/moe_layers-0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: moe-layers\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
            for group, points in project["entry-points"].items()
        )
    )
    # A .pth file is one line of Python among comments.
    hook = ROOT / "adapters/moe_fairseq/compat/moe_layers_fairseq.pth"
    (scratch / "site/sitecustomize.py").write_text(hook.read_text())
    ours = [scratch / "site", ROOT, ROOT / "adapters", ROOT / "recipes", ROOT / "tools"]
    carried, loopback = carried_packages(scratch), "lo0" if sys.platform == "darwin" else "lo"
    return {
        # Once torch.compile has run, Triton would otherwise look in torch's folder instead.
        "TRITON_CACHE_DIR": str(Path.home() / ".triton/cache"),
        **{name: value for name, value in os.environ.items() if name not in _DROPPED},
        "PYTHONPATH": _joined(*ours, carried, os.environ.get("PYTHONPATH")),
        "PATH": _joined(carried / "bin", os.environ.get("PATH")),
        "PYTHONUNBUFFERED": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "HF_HUB_OFFLINE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or each step would start a worker for each core
    }


def _joined(*paths: Path | str | None) -> str:
    return os.pathsep.join(str(path) for path in paths if path)
