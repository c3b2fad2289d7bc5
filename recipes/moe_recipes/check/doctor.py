"""`moe-layers doctor`: what works on this machine, and the remedy for what does not."""

import contextlib
import json
import platform
import shlex
import subprocess
import sys
from importlib import metadata
from typing import Any

import torch

from moe_layers.kernels import status
from moe_layers.options import ConfigError
from moe_recipes.hosts import find_host, host_names
from moe_recipes.quiet import quiet
from moe_recipes.run.failures import first_failure
from moe_recipes.run.launch import environment

_PACKAGES = ("moe-layers", "torch", "triton", "numpy")
_EXCHANGE_SECONDS = 180


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _devices() -> list[str]:
    cpu = f"cpu: {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        cpu,
        *(
            f"cuda:{at}: {card.name}, sm_{card.major}{card.minor}, {card.total_memory >> 30} GiB"
            for at, card in enumerate(cards)
        ),
    ]


def _host(name: str) -> dict[str, Any]:
    command = None
    try:
        with quiet():
            host = find_host(name)
            command = host.install_command()
            patches = host.patches()
        return {"ok": True, "patches": patches, "cures": patches}  # scripts may read either key
    except ConfigError as error:
        return {"ok": False, "why": str(error)}
    except Exception as error:  # a host's import can fail in any way
        return {
            "ok": False,
            "why": f"it cannot be imported ({type(error).__name__}: {error}). "
            "Unset MOE_LAYERS_SKIP_PATCHES and MOE_LAYERS_SKIP_CURES, or install it again"
            + (f" with:\n  {command}" if command else ""),
        }


def _packages() -> list[str]:
    packages = [*_PACKAGES]
    for name in host_names():
        with contextlib.suppress(Exception):  # a broken host is reported in its own row
            packages += find_host(name, installed=False).distributions
    return packages


def _exchange() -> dict[str, Any]:
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--standalone", "--tee", "3"),
        *(
            "--local-addr",
            "127.0.0.1",
            "--nproc-per-node",
            "2",
            "-m",
            "moe_recipes.check.exchange_probe",
        ),
    ]
    with subprocess.Popen(
        command, env=environment(), text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        try:
            log = process.communicate(timeout=_EXCHANGE_SECONDS)[0].splitlines()
        except subprocess.TimeoutExpired:
            process.terminate()
            log = [f"it did not end within {_EXCHANGE_SECONDS} seconds"]
    results = [line.partition("result: ")[2] for line in log if "result: {" in line]
    if process.returncode == 0 and results:
        return {"ok": True, **json.loads(results[0])}
    cause = ([line for line in first_failure(log)[1] if line.strip()] or ["no output"])[-1]
    remedy = "check that GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name working interfaces"
    return {"ok": False, "why": f"{cause}: {remedy}. To see more, run {shlex.join(command)}"}


def examine(hosts: list[str], build: bool) -> dict[str, Any]:
    """Return the findings, as `--json` prints them.

    Args:
        hosts: the names of the hosts that must work. Each is imported into this process.
        build: whether to compile the kernels now.
    """
    found: dict[str, Any] = {
        "versions": {"python": platform.python_version()}
        | {one: _version(one) for one in _packages()},
        "devices": _devices(),
        "compiler": status.compiler(),
        "ops": {op: status.of_backends(op, build) for op in status.OPS},
        "exchange": _exchange(),
        "hosts": {name: _host(name) for name in hosts},  # last: their patches change this process
    }
    faults = [f"{name} cannot run" for name, host in found["hosts"].items() if not host["ok"]]
    if not hosts:
        faults.append("no host is registered: install moe-layers itself")
    if build and any(
        one["cpp"]["state"] != status.BUILT for one in found["ops"].values() if "cpp" in one
    ):
        faults.append("the C++ kernels were not built")
    return found | {"ok": not faults, "faults": faults}


def _as_text(found: dict[str, Any]) -> str:
    versions = (f"{name} {version or 'is absent'}" for name, version in found["versions"].items())
    rows = [("versions", ", ".join(versions)), *(("device", one) for one in found["devices"])]
    rows.append(("compiler", found["compiler"]))
    for op, backends in found["ops"].items():
        for backend, one in backends.items():
            rows.append((f"{op}, {backend}", ": ".join(filter(None, one.values()))))
    for name, host in found["hosts"].items():
        patches = ", ".join(host.get("patches", ())) or "none"
        rows.append(
            (name, f"works; compatibility patches: {patches}" if host["ok"] else host["why"])
        )
    exchange = found["exchange"]
    rows.append((
        "two ranks",
        f"work over {exchange['backend']}, within {exchange['error']:.0e} of one process"
        if exchange["ok"] else f"fail, so only one process can train: {exchange['why']}",
    ))  # fmt: skip
    verdict = (
        "The tiny recipes can run." if found["ok"] else f"Not ready: {'; '.join(found['faults'])}."
    )
    lines = (f"{label:<19}" + text.replace("\n", "\n" + " " * 19) for label, text in rows)
    return "\n".join([*lines, "", verdict])


def doctor(hosts: list[str] | None, build: bool, as_json: bool) -> int:
    """Print the findings of `examine`, by default for all hosts. Return the exit status."""
    for name in hosts or ():
        find_host(name, installed=False)
    found = examine(hosts or host_names(), build)
    print(json.dumps(found, indent=2) if as_json else _as_text(found))
    return 0 if found["ok"] else 1
