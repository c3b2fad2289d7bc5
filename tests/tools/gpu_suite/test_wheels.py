"""Carried wheels fill the machine's gaps, and hide nothing that works there."""

import ensurepip
import shutil
import zipfile
from pathlib import Path

from gpu_suite import wheels


def write_wheel(folder, name, version, needs=()):
    requires = "".join(f"Requires-Dist: {one}\n" for one in needs)
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        for file, text in files.items():
            wheel.writestr(f"{name}-{version}.dist-info/{file}", text)


def test_only_what_is_missing_or_too_old_is_unpacked_and_never_numpy(tmp_path, monkeypatch):
    shutil.copy(next(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl")), tmp_path)
    monkeypatch.setattr(wheels, "HOSTS", {"fairseq": "json", "new-host": "new_host"})
    write_wheel(tmp_path, "absent", 1, ["six>=999", "tqdm", "numpy>=999"])
    for name in ("six", "tqdm", "numpy", "torch", "fairseq", "new_host"):
        write_wheel(tmp_path, name, 999, ["unresolvable"] * (name == "new_host"))
    wheels.install(tmp_path, tmp_path / "target", ["absent"])
    assert {file.stem for file in tmp_path.glob("target/*.py")} == {"absent", "new_host", "six"}


def test_the_requirements_follow_the_hosts_extras():
    names = {*map(wheels._name, wheels.requirements())}
    assert {"hydra-core", "pydantic", "pyyaml", "pytest-timeout", "transformers"} < names
    assert not names & {"torch", "numpy", "triton", "megatron-core", "matplotlib"}
