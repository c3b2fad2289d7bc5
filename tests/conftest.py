import gc
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

# Spinning threads of several test processes would fight over the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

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


def pytest_configure():
    # Built kernels outlive a test run, but none may meet the corpora of an earlier one.
    if "MOE_LAYERS_CACHE" not in os.environ:
        os.environ["MOE_LAYERS_CACHE"] = str(cache_folder() / "tests")
        shutil.rmtree(cache_folder() / "prepared", ignore_errors=True)
    if "TRITON_INTERPRET" in os.environ and find_spec("triton"):
        from support import interpreter

        interpreter.speed_up()


def pytest_addoption(parser):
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


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
