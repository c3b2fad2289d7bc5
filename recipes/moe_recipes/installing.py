"""The command that adds an extra to this installation of moe-layers."""

import json
import shlex
import sys
from collections.abc import Sequence
from importlib import metadata
from urllib.parse import unquote, urlparse

_EXTRAS = {
    "onnx": "onnx", "onnxruntime": "onnx", "onnxscript": "onnx",
    "triton": "triton", "wandb": "wandb",
}  # fmt: skip


def install_command(extra: str, without_dependencies: Sequence[str] = ()) -> str:
    """Return the shell command that installs `moe-layers[extra]` from where moe-layers came from.

    Args:
        extra: one of the package's optional dependency groups.
        without_dependencies: requirements to install afterwards, with `--no-deps`.
    """
    try:
        ours = metadata.distribution("moe-layers")
        origin = json.loads(ours.read_text("direct_url.json") or "{}")
        with_uv = (ours.read_text("INSTALLER") or "").strip() == "uv"
    except metadata.PackageNotFoundError:
        origin, with_uv = {}, False
    python = sys.executable
    pip = ["uv", "pip", "install", "-p", python] if with_uv else [python, "-m", "pip", "install"]
    wanted = [f"moe-layers[{extra}]"]
    if origin.get("dir_info", {}).get("editable"):
        wanted = ["-e", f"{unquote(urlparse(origin['url']).path)}[{extra}]"]
    elif vcs := origin.get("vcs_info"):
        # After a name, an older pip refuses a repository's URL that has no host.
        url = origin["url"] if with_uv else origin["url"].replace("file:///", "file://localhost/")
        wanted = [f"{wanted[0]} @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    elif origin:
        wanted = [f"{wanted[0]} @ {origin['url']}"]
    commands = [[*pip, *wanted]]
    if without_dependencies:
        commands.append([*pip, "--no-deps", *without_dependencies])
    return " && ".join(map(shlex.join, commands))


def install_command_for(module: str) -> str:
    """Return the shell command that installs the extra which provides `module`."""
    return install_command(_EXTRAS.get(module.partition(".")[0], "recipes"))
