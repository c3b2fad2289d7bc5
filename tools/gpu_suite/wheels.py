"""Gather the wheels that an offline machine with torch lacks, and install them there."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

ROOT = Path(__file__).resolve().parents[2]
MOST_MIB = 55
# Distribution and module. They come without dependencies: fairseq's cannot be resolved, and
# Megatron's are torch and numpy.
HOSTS = {"fairseq": "fairseq", "megatron-core": "megatron"}
# The machine's own builds of these suit its driver and each other. No wheel may replace them.
MACHINES_OWN = {"numpy", "torch", "triton"}
_NOT_USED = {"matplotlib", "moe-layers", "pyarrow", "sentencepiece", "tensorboard"}
_FOR_THE_CHECK = ["packaging>=24.2", "pytest>=8", "pytest-timeout", "transformers>=5"]


def _name(text: str) -> str:
    """Of a requirement, such as `PyYAML>=6`."""
    return re.split(r"[^\w.-]", text)[0].lower().replace("_", "-")


def _name_of_wheel(wheel: Path) -> str:
    return _name(wheel.name.partition("-")[0])


def requirements() -> list[str]:
    """What the check imports besides the hosts and torch, in the project's ranges of versions."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = [*project["dependencies"], *extras["recipes"], *extras["fairseq"], *extras["megatron"]]
    others = {*HOSTS, *MACHINES_OWN, *_NOT_USED}
    return sorted({one for one in listed if _name(one) not in others} | {*_FOR_THE_CHECK})


def _drop_examples(wheel: Path) -> None:
    """Three quarters of fairseq's wheel are the sample data of its examples."""
    whole = wheel.rename(wheel.with_suffix(".zip"))
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(wheel, "w") as target:
        for member in source.infolist():
            if not member.filename.startswith("fairseq/examples/"):
                target.writestr(member, source.read(member))
    whole.unlink()


def gather(folder: Path) -> None:
    """Replace the wheels in `folder` by those for this Python, at requirements.txt's versions."""
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "wheel", "-q", "-w", scratch]
        pip += ["-c", str(ROOT / "requirements.txt")]
        print("Gathering wheels. Building fairseq's takes a minute or two, once.", flush=True)
        subprocess.run([*pip, "--no-deps", "pip", *HOSTS], check=True)
        subprocess.run([*pip, *requirements()], check=True)
        _drop_examples(next(Path(scratch).glob("fairseq-*.whl")))
        wheels = [one for one in Path(scratch).iterdir() if _name_of_wheel(one) not in MACHINES_OWN]
        if (mib := sum(wheel.stat().st_size for wheel in wheels) / 2**20) > MOST_MIB:
            sys.exit(f"error: the wheels take {mib:.1f} MiB, over {MOST_MIB}: extend _NOT_USED")
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("*.whl"):
            stale.unlink()
        for wheel in wheels:
            shutil.move(wheel, folder)
    print(f"{folder}: {len(wheels)} wheels, {mib:.1f} MiB")


def install(folder: Path, target: Path, wanted: list[str]) -> None:
    """Unpack into `target` what this Python lacks, or has too old, of the hosts and `wanted`."""
    wheels = {_name_of_wheel(wheel): wheel for wheel in sorted(folder.glob("*.whl"))}
    if "pip" not in wheels:
        sys.exit(f"error: {folder} has no wheel of pip: fill it with `make gpu-wheels`")

    def pip_install(*words: str | Path) -> str:
        # The folder's own pip, without the machine's settings, which may name other sources.
        command = [sys.executable, wheels["pip"] / "pip", "install", "-q", "--no-index", *words]
        variables = {name: value for name, value in os.environ.items() if name[:4] != "PIP_"}
        variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_ROOT_USER_ACTION": "ignore"}
        return subprocess.check_output(command, env=variables, text=True)

    # With --target, pip ignores what is installed. So a dry run chooses, and a second unpacks.
    report = json.loads(pip_install("--dry-run", "--report", "-", "-f", folder, *wanted))
    urls = [one["download_info"]["url"] for one in report["install"]]
    chosen = [Path(url2pathname(urlparse(url).path)) for url in urls]
    chosen += [wheels[name] for name in HOSTS.keys() & wheels if not find_spec(HOSTS[name])]
    if chosen := sorted(one for one in chosen if _name_of_wheel(one) not in MACHINES_OWN):
        pip_install("--no-deps", "--no-compile", "--target", target, *chosen)
    print("installed:", *map(_name_of_wheel, chosen))


def main() -> None:
    """`gather FOLDER`, or `install FOLDER TARGET`."""
    parser = argparse.ArgumentParser(description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("gather").add_argument("folder", type=Path)
    (installing := actions.add_parser("install")).add_argument("folder", type=Path)
    installing.add_argument("target", type=Path)
    args = parser.parse_args()
    try:
        if args.action == "gather":
            gather(args.folder)
        else:
            install(args.folder, args.target, requirements())
    except subprocess.CalledProcessError:
        remedy = "gather the wheels with this Python version, on this kind of machine"
        sys.exit("error: pip failed, as above" + f": {remedy}" * (args.action == "install"))


if __name__ == "__main__":
    main()
