import contextlib
import gc
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

# Spinning threads of several test processes would fight over the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Inductor would try each vector instruction set that the CPU has, with a build and a new Python.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "support/site"), os.environ.get("PYTHONPATH")])
)
gc.set_threshold(200_000, 20, 20)

import torch  # noqa: E402

# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from moe_layers.kernels.cache import cache_folder  # noqa: E402

pytest.register_assert_rewrite("support")

from support.site import fork_server  # noqa: E402

pytest_plugins = ["support.durations"]

# A test file that imports one of these looks after processes itself, and needs real ones.
PROCESS_TOOLS = ("psutil", "resource", "signal", "subprocess")


@contextlib.contextmanager
def own_cache():
    """Built kernels outlive a test run, but no run may meet the corpora of another."""
    (kept := cache_folder() / "tests").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="run-", dir=kept) as folder:
        for library in kept.glob("*.so"):
            Path(folder, library.name).symlink_to(library)
        yield folder
        for library in Path(folder).glob("*.so"):
            if not library.is_symlink():
                Path(shutil.copy(library, kept / f"{os.getpid()}.new")).replace(kept / library.name)


def pytest_configure(config):
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    if "MOE_LAYERS_CACHE" not in os.environ:
        os.environ["MOE_LAYERS_CACHE"] = stack.enter_context(own_cache())
    if "TRITON_INTERPRET" in os.environ and find_spec("triton"):
        from support import interpreter

        interpreter.speed_up()
    if hasattr(config, "workerinput"):
        os.environ.update(config.workerinput["fork server"])
    elif sys.platform == "linux" and not config.getoption("--cold"):
        address = stack.enter_context(fork_server.running(torch.cuda.is_available()))
        os.environ[fork_server.SERVER] = address


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """The workers of xdist share their controller's server. Starting cold, they drop its name."""
    name = fork_server.SERVER
    node.workerinput["fork server"] = {name: os.environ[name]} if name in os.environ else {}


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start no process from the fork server")
    parser.addoption(
        "--part", metavar="I/N", help="of the selected tests, every N-th from the I-th"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "moe_megatron" in Path(item.path).parts:
            item.add_marker(pytest.mark.megatron)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    yield
    if part := config.getoption("--part"):
        first, step = map(int, part.split("/"))
        items[:] = items[first::step]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """In a cold test, and the fixtures that it sets up, no process comes from the fork server."""
    imports_tools = not vars(item.module).keys().isdisjoint(PROCESS_TOOLS)
    marker = item.get_closest_marker
    with pytest.MonkeyPatch.context() as patch:
        if marker("cold") or (imports_tools and not marker("warm")):
            patch.delenv(fork_server.SERVER, raising=False)
        return (yield)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def no_process_group_left():
    """A command that runs Megatron in this process starts one, which the next file would find."""
    yield
    if torch.distributed.is_initialized():
        if megatron := sys.modules.get("megatron.core.parallel_state"):
            megatron.destroy_model_parallel()
        torch.distributed.destroy_process_group()
