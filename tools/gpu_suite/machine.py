"""Print one line on the GPU and the versions. It fails without a GPU, unless given --rehearse."""

import os
import platform
import sys
from importlib.metadata import PackageNotFoundError, version

import torch

_PACKAGES = ("triton", "numpy", "transformers", "fairseq", "megatron-core")


def _version(name: str) -> str:
    try:
        return f"{name} {version(name)}"
    except PackageNotFoundError:
        return f"no {name}"


def main() -> None:
    """Print the line, or exit with the remedy."""
    if "--rehearse" in sys.argv:
        device = "Rehearsal on a CPU, whose times mean nothing"
    elif torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties()
        device = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    else:
        sys.exit(f"torch {torch.__version__} finds no GPU: check the driver, or use --rehearse")
    software = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    print(f"{device}; {os.cpu_count()} cores;", ", ".join([*software, *map(_version, _PACKAGES)]))


if __name__ == "__main__":
    main()
