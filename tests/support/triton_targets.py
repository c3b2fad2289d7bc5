"""Compile, for a card that is not here, exactly the kernels that a call would launch on it."""

import contextlib
import functools
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

SHARED_KIB_PER_SM = {80: 164, 86: 100, 90: 228, 100: 228}
INSTRUCTIONS = ("mma.sync", "wgmma", "tcgen05.mma", "cp.async", "cp.async.bulk", "tf32", "atom.")


@contextlib.contextmanager
def compiling_for(architecture):
    """Yields a list that gains a report for each launch. Use tensors on the meta device."""
    reports, launch = [], JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = launch(kernel, *arguments, warmup=True, **options)
        tile = [options.get("BLOCK_M"), options.get("BLOCK_N")]
        reports.append(_report(compiled, architecture) | {"tile": tile, "default": True})

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)
    with mock.patch.object(JITFunction, "run", compile_only):
        yield reports


class TorchOperations(TorchDispatchMode):
    """Lists torch's own device operations, inside our ops too: name, operand dtypes and bytes."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "moe_layers":  # the real op, where `meta` would run its fake
            with self:
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return op.redispatch(keys, *arguments, **(options or {}))
        result = op(*arguments, **(options or {}))
        tensors = [one for one in tree_leaves((arguments, result)) if torch.is_tensor(one)]
        free = op.is_view or re.search("empty|_unsafe_view", str(op))
        if not free and any(one.is_meta for one in tensors):
            dtypes = [str(one.dtype) for one in tensors]
            self.found.append((str(op), dtypes, sum(one.nbytes for one in tensors)))
        return result


@functools.cache
def _report(compiled, architecture):
    ptx, ir, tools = compiled.asm["ptx"], compiled.asm["ttir"], triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", cubin.name], text=True)
        registers, spilled = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
        disassemble = [tools.nvdisasm.path, "-c", cubin.name]
        in_loop = spilled and spills_in_loops(
            subprocess.run(disassemble, capture_output=True, text=True, check=True).stdout
        )
    warps, shared = compiled.metadata.num_warps, compiled.metadata.shared
    operands = r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xb?f(?:16|32)"
    return {
        "kernel": compiled.name,
        "binary": compiled.hash,
        "shared": shared,
        "registers": registers,
        "spilled": spilled,
        "spills_in_loop": in_loop,
        "blocks_per_sm": min(
            65536 // (warps * 32 * -(-registers // 8) * 8),
            SHARED_KIB_PER_SM[architecture] * 1024 // (shared + 1024),
        ),
        "buffers": min(map(int, re.findall(operands, compiled.asm["ttgir"])), default=0),
        "has_product": "tt.dot" in ir,
        "instructions": [name for name in INSTRUCTIONS if name in ptx],
        "narrow_products": sorted(_narrow_products(ir)),
    }


def spills_in_loops(assembly):
    """How many accesses of the stack lie in a loop, be it one that the compiler has unrolled."""
    # After the kernel's end come slow paths, such as a barrier's wait, that jump back into it.
    lines, labels, looped = assembly.rpartition("EXIT")[0].splitlines(), {}, set()
    for number, line in enumerate(lines):
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = number
        elif (jump := re.search(r"BRA\b.*(\.L_\w+)", line)) and jump[1] in labels:
            looped.update(range(labels[jump[1]], number))
    products = [number for number, line in enumerate(lines) if re.search("(HG?|UTCH)MMA", line)]
    if products and looped.isdisjoint(products):
        looped.update(range(products[0], products[-1]))
    assert looped, "found no main loop"
    return sum(bool(re.search(r"\b(STL|LDL)\b", lines[number])) for number in looped)


def _narrow_products(ir):
    """The constants by which whole vectors of 32-bit indices are multiplied."""
    constants = dict(re.findall(r"(%[\w-]+) = arith.constant dense<(\d+)> : tensor<\S*xi32>", ir))
    factors = re.findall(r"arith.muli (%[\w-]+), (%[\w-]+) : tensor<\S*xi32>", ir)
    return {int(constants[name]) for pair in factors for name in pair if name in constants}
