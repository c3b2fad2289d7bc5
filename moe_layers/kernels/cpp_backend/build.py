"""Compile a C++ source once per machine, and load it.

The sources include no PyTorch header and export plain C functions. So a build takes seconds, and
needs nothing but a compiler.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from filelock import FileLock

from moe_layers.kernels.cache import cache_folder
from moe_layers.kernels.select import BackendError

SOURCES = Path(__file__).parent / "csrc"
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC", "-shared", "-fvisibility=hidden")
_X86_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"),
    "AVX2": ("-mavx2", "-mfma"),
}
# OpenMP shares torch's pool of threads. Compilers without it get plain threads.
_THREAD_FLAGS = ("-fopenmp", "-pthread")


def find_compiler() -> list[str]:
    if named := os.environ.get("CXX", "").strip():
        command = shlex.split(named)
        if not shutil.which(command[0]):
            raise BackendError(f"the C++ compiler CXX={named} was not found: correct or unset CXX")
        return command
    for name in ("g++", "c++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BackendError("no C++ compiler was found: install g++, or set CXX to your compiler")


def _multiplies_bf16() -> bool:
    supported = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return supported and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _l2_kibibytes() -> int:
    """One thread's share, where the threads of a core have a common cache."""
    found = torch.cpu.get_capabilities()
    sharing = found.get("num_logical_cores", 1) // (found.get("num_physical_cores") or 1)
    return int(found.get("l2_cache_size", 0)) // max(sharing, 1) >> 10


def _flags(name: str) -> list[str]:
    vectors = _X86_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())
    pairs = ["-mavx512bf16"] if name.endswith("_bf16") and _multiplies_bf16() else []
    cache = [f"-DMOE_L2_KIB={_l2_kibibytes()}"] if name.startswith("experts") else []
    return [*_FLAGS, *vectors, *pairs, *cache]


def library_path(name: str, compiler: list[str]) -> Path:
    """Where the build of these sources, for this torch, compiler and CPU, belongs."""
    version = subprocess.run([*compiler, "--version"], capture_output=True, check=False).stdout
    machine = (platform.system(), platform.machine(), platform.libc_ver())
    facts = (str(torch.__version__), compiler, version, machine, _flags(name))
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted([*SOURCES.glob(f"{name.split('_')[0]}*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return cache_folder() / f"{name}-{digest.hexdigest()[:20]}.so"


@contextlib.contextmanager
def _one_builder(target: Path) -> Iterator[None]:
    """The system frees this lock when its holder dies. It only saves work, so it may be absent."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(target.with_suffix(".lock"), timeout=120))
        yield


def _compile(name: str, compiler: list[str], target: Path) -> None:
    print(f"moe-layers: building the C++ {name} kernels, once, in {target.parent}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix="building-") as scratch:
        unfinished = Path(scratch) / target.name
        for threads in _THREAD_FLAGS:
            command = [
                *compiler,
                *_flags(name),
                threads,
                f"{SOURCES / name}.cpp",
                f"-o{unfinished}",
            ]
            result = subprocess.run(
                command, capture_output=True, text=True, errors="replace", check=False
            )
            if result.returncode == 0 and unfinished.exists():
                # The final name only ever holds a whole library, however a build is interrupted.
                _seal(unfinished)
                unfinished.replace(target)
                return
    raise BackendError(
        f"`{shlex.join(command)}` failed: set CXX to a working C++17 compiler.\n"
        f"{result.stderr[-2000:]}".strip()
    )


def try_compiler() -> None:
    """Whether it can build at all, in a fraction of a real build's time."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [*find_compiler(), *_flags(""), "-xc++", "-", f"-o{scratch}/trial.so"]
        source = b"#include <vector>\nstd::vector<float> numbers(1);\n"
        result = subprocess.run(command, input=source, capture_output=True, check=False)
        if result.returncode or not Path(scratch, "trial.so").exists():
            raise BackendError(
                f"{command[0]} cannot build a library: set CXX to a working C++17 compiler.\n"
                f"{result.stderr[-500:].decode(errors='replace')}".strip()
            )


def _seal(library: Path) -> None:
    """Append a checksum, which the loader ignores. Loading a truncated library would crash."""
    content = library.read_bytes()
    library.write_bytes(content + hashlib.sha256(content).digest())


def is_whole(library: Path) -> bool:
    content = library.read_bytes() if library.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


@functools.cache
def _load(name: str) -> ctypes.CDLL | str:
    """The library, or the reason why there is none: a failed build is not tried twice."""
    try:
        compiler = find_compiler()
        target = library_path(name, compiler)
        if not is_whole(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with _one_builder(target):
                if not is_whole(target):
                    _compile(name, compiler, target)
        return ctypes.CDLL(str(target))
    except BackendError as error:
        return str(error)
    except OSError as error:
        return f"{error}: set MOE_LAYERS_CACHE to a folder where you may write and execute files"


@functools.cache
def has_bf16_library(name: str) -> bool:
    """Whether this CPU has the instructions, and the compiler knows them."""
    return _multiplies_bf16() and not isinstance(_load(f"{name}_bf16"), str)


def load_library(name: str) -> ctypes.CDLL:
    library = _load(name)
    if isinstance(library, str):
        raise BackendError(library)
    return library
