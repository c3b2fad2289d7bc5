"""Installs the committed checkout as users do, and uses each installation from another folder.

A wheel and a git URL, each with pip and with uv. It needs a package index, and 20 minutes.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH = re.findall(r"^torch==\S+", (ROOT / "requirements.txt").read_text(), re.M)[0]
TRANSFORMERS_PAGE = ROOT / "docs/transformers.md"
CORE = """
import os, sys, pathlib
import moe_layers
assert not {"torch", "fairseq", "megatron"} & {*sys.modules}
assert pathlib.Path(moe_layers.__file__).is_relative_to(sys.prefix)
moe_layers.MoE
assert not {"fairseq", "megatron"} & {*sys.modules}
assert not os.path.exists(os.environ["MOE_LAYERS_CACHE"]), "importing built something"
import torch
out = moe_layers.MoE(moe_layers.MoEConfig(16, 16, 4))(torch.randn(9, 16))
out.hidden.sum().backward()
assert out.stats.backend == "cpp"
"""


class Installation:
    """A new virtual environment in `folder`, which `installer` (pip or uv) fills."""

    def __init__(self, folder: Path, installer: str, uv: Path) -> None:
        self.folder, self.bin = folder, folder / "venv/bin"
        folder.mkdir()
        self.env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
        self.env |= {
            "PATH": os.pathsep.join([str(self.bin), str(uv.parent), os.environ["PATH"]]),
            "VIRTUAL_ENV": str(self.bin.parent),
            "MOE_LAYERS_CACHE": str(folder / "cache"),
        }
        if links := os.environ.get("PIP_FIND_LINKS"):  # uv does not read pip's settings
            self.env.setdefault("UV_FIND_LINKS", links)
        self.install = "pip install" if installer == "pip" else "uv pip install"
        python = shlex.quote(sys.executable)
        self.run(f"{python} -m venv venv" if installer == "pip" else f"uv venv -p {python} venv")

    def run(self, command: str, status: int = 0) -> str:
        """The output of a shell command. Any exit status but `status` ends the check."""
        print(f"  {command.strip().splitlines()[0][:110]}", flush=True)
        result = subprocess.run(
            ["bash", "-ec", command], cwd=self.folder, env=self.env, text=True, timeout=1800,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        if result.returncode != status:
            sys.exit(f"{result.stdout[-5000:]}\nfailed with {result.returncode}: {command}")
        return result.stdout

    def follow_the_remedy(self, command: str) -> None:
        """The message's last line is the command that installs what is missing."""
        self.run(self.run(command, status=2).splitlines()[-1])


def check(place: Installation, source: str) -> None:
    """Install from `source`, a wheel's or a git URL, and run the README's commands."""
    place.run(f"{place.install} {TORCH}")
    before = {*place.run(f"{place.install.replace('install', 'freeze')} -q").splitlines()}
    place.run(f"{place.install} {source}")
    added = {*place.run(f"{place.install.replace('install', 'freeze')} -q").splitlines()} - before
    assert {re.split("[ =]", line)[0] for line in added} == {"moe-layers", "safetensors"}, added
    place.run(f"python -c {shlex.quote(CORE)}")
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        place.run("moe-layers --help")
        seconds.append(time.perf_counter() - start)
    assert min(seconds) < 0.5, seconds

    place.follow_the_remedy("moe-layers train fairseq_lm_tiny")  # the recipes' own needs
    place.follow_the_remedy("moe-layers train fairseq_lm_tiny")
    place.follow_the_remedy("moe-layers train megatron_gpt_tiny")
    if place.install == "pip install":  # as the README says
        source = source.replace("git+file:///", "git+file://localhost/")
    readme = (ROOT / "README.md").read_text()
    for line in re.findall(r"^pip install (.*)", readme, re.M):
        words = line.replace('".[', '"moe-layers[').replace(']"', f'] @ {source}"')
        place.run(f"{place.install} {words}")
    place.run(f'{place.install} "moe-layers[transformers] @ {source}"')
    for example in re.findall(r"```python\n(.*?)```", TRANSFORMERS_PAGE.read_text(), re.S):
        place.run(f"python -c {shlex.quote(example)}")
    place.run("moe-layers doctor")
    for host, recipe in (("fairseq", "fairseq_lm_tiny"), ("megatron", "megatron_gpt_tiny")):
        assert "back end: cpp" in place.run(f"moe-layers train {recipe} out=runs/demo/{host}")
    for example in re.findall(r"```sh\n(.*?)```", readme, re.S):
        place.run(example.replace("adapters/moe_fairseq", "moe_fairseq"))


def main() -> None:
    """Check each way to install."""
    ways = ["pip-wheel", "uv-git", "pip-git", "uv-wheel"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ways, action="append")
    chosen = parser.parse_args().only or ways
    with tempfile.TemporaryDirectory(prefix="moe-layers-package-") as scratch:
        folder, pip = Path(scratch), [sys.executable, "-m", "pip", "-q"]
        subprocess.run([*pip, "install", "--target", folder / "uv", "uv"], check=True)
        sources = {"git": f"git+{ROOT.as_uri()}"}
        subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, sources["git"]], check=True)
        (wheel,) = folder.glob("*.whl")
        names = zipfile.ZipFile(wheel).namelist()
        for package in ("layers", "fairseq", "megatron", "transformers", "recipes"):
            assert f"moe_{package}/py.typed" in names
        sources["wheel"] = wheel.as_uri()
        for way in chosen:
            print(f"{way}:")
            installer, source = way.split("-")
            check(Installation(folder / way, installer, folder / "uv/bin/uv"), sources[source])
    print("All installations work.")


if __name__ == "__main__":
    main()
