"""The build cache, and what happens when a build is impossible."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_layers.kernels.cpp_backend import build
from support.processes import ROOT, run_python

TRAIN = """
import sys, torch, warnings
from moe_layers import MoE, MoEConfig
warnings.simplefilter("always", RuntimeWarning)
for activation in ("swiglu", "relu"):
    layer = MoE(MoEConfig(8, 8, 4, activation=activation, backend=sys.argv[1]))
    out = layer(torch.randn(5, 8))
    out.hidden.sum().backward()
    assert layer.experts.w_in.grad.any()
print("ran on", out.stats.backend)
"""
LOAD = "from moe_layers.kernels.cpp_backend.build import load_library; load_library('experts')"


@pytest.fixture
def quick_compiler(tmp_path, monkeypatch):
    (compiler := tmp_path / "quick").write_text('#!/bin/sh\nexec g++ "$@" -O0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))


@pytest.mark.slow
def test_processes_that_start_together_build_once(tmp_path, quick_compiler):
    def load(_):
        return run_python(LOAD, env={"MOE_LAYERS_CACHE": tmp_path / "a cache"}).stdout

    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(load, range(3)))
    assert sum("building the C++" in output for output in outputs) == 1
    (library,) = (tmp_path / "a cache").glob("*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert "building the C++" in load(0), "a damaged library is built again"


@pytest.mark.slow
def test_a_killed_build_does_not_block_the_next(tmp_path, quick_compiler):
    env = os.environ | {"MOE_LAYERS_CACHE": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", LOAD], env=env, cwd=ROOT, start_new_session=True
    ) as first:
        while not list(tmp_path.glob("building-*")):
            assert first.poll() is None
            time.sleep(0.01)
        os.killpg(first.pid, signal.SIGKILL)
    assert not list(tmp_path.glob("*.so"))
    assert "ran on cpp" in run_python(TRAIN, "cpp", env=env, timeout=90).stdout


@pytest.mark.slow
def test_without_a_compiler_auto_warns_once_and_cpp_refuses(tmp_path):
    env = {"MOE_LAYERS_CACHE": tmp_path, "PATH": tmp_path, "CXX": None}
    output = run_python(TRAIN, "auto", env=env).stdout
    assert output.count("no C++ compiler was found: install g++") == 1
    assert "ran on torch" in output
    refused = run_python(TRAIN, "cpp", env=env, check=False)
    assert refused.returncode != 0
    assert "backend='cpp' cannot run: no C++ compiler" in refused.stdout


@pytest.mark.slow
def test_a_failing_compiler_is_quoted(tmp_path):
    compiler = tmp_path / "cxx"
    compiler.write_text("#!/bin/sh\necho 'fatal error: cstdint: No such file' >&2\nexit 1\n")
    compiler.chmod(0o755)
    output = run_python(TRAIN, "auto", env={"MOE_LAYERS_CACHE": tmp_path, "CXX": compiler}).stdout
    assert output.count("cstdint: No such file") == output.count("building the C++") == 1
    assert "ran on torch" in output


NARROWER = ["default", *["avx2"] * (torch.backends.cpu.get_cpu_capability() == "AVX512")]


@pytest.mark.parametrize("capability", NARROWER)
@pytest.mark.slow
def test_narrower_vectors_and_plain_threads_give_the_same_results(tmp_path, capability):
    compiler = tmp_path / "cxx"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    tests = [
        "tests/moe_layers/kernels/test_experts_exact.py",
        "tests/moe_layers/attention/test_exact.py",
        "tests/moe_layers/attention/selection/test_selected.py",
    ]
    env = {"MOE_LAYERS_CACHE": tmp_path, "CXX": compiler, "ATEN_CPU_CAPABILITY": capability}
    code = f"import pytest; raise SystemExit(pytest.main(['-q', '-k', 'cpp', *{tests}]))"
    assert " passed" in run_python(code, env=env, cwd=ROOT).stdout
    built = sorted(library.name.partition("-")[0] for library in tmp_path.glob("*.so"))
    assert built == ["attention", "decoding", "experts", "selected"]


def test_the_cache_key_covers_source_torch_compiler_and_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "csrc"))
    compiler = tmp_path / "cxx"
    compiler.write_text("#!/bin/sh\necho 12\n")
    compiler.chmod(0o755)
    monkeypatch.setattr(build, "_flags", lambda name: ["-mavx2"])
    changes = [
        lambda: None,
        lambda: (build.SOURCES / "simd.h").write_text("//"),
        lambda: (build.SOURCES / "experts.cpp").write_text("//"),
        lambda: monkeypatch.setattr(torch, "__version__", "9.9"),
        lambda: compiler.write_text("#!/bin/sh\necho 13\n"),
        lambda: monkeypatch.setattr(build, "_flags", lambda name: ["-mavx512f"]),
    ]
    paths = set()
    for change in changes:
        change()
        paths |= {build.library_path("experts", [str(compiler)]) for _ in range(2)}
    assert len(paths) == len(changes)
