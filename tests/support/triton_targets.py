"""Compile, for a card that is not here, exactly the kernels that a call would launch on it."""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


@contextlib.contextmanager
def compiling_for(architecture):
    """Yields a list that gains a report for each launch. Use tensors on the meta device."""
    reports, launch = [], JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = launch(kernel, *arguments, warmup=True, **options)
        reports.append(_report(compiled))

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)
    with mock.patch.object(JITFunction, "run", compile_only):
        yield reports


def _report(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    ptx, ir = compiled.asm["ptx"], compiled.asm["ttir"]
    return {
        "kernel": compiled.name,
        "default": True,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "has_product": "tt.dot" in ir,
        "instructions": [
            name
            for name in ("mma.sync", "wgmma", "tcgen05.mma", "cp.async", "tf32", "atom.")
            if name in ptx
        ],
        "narrow_products": sorted(_narrow_products(ir)),
    }


def _narrow_products(ir):
    """The constants by which whole vectors of 32-bit indices are multiplied."""
    constants = dict(re.findall(r"(%[\w-]+) = arith.constant dense<(\d+)> : tensor<\S*xi32>", ir))
    factors = re.findall(r"arith.muli (%[\w-]+), (%[\w-]+) : tensor<\S*xi32>", ir)
    return {int(constants[name]) for pair in factors for name in pair if name in constants}
