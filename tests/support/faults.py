"""Plant faults: code in the processes that `moe-layers` starts, and damage in files."""

import zipfile

from moe_layers.checkpoint.files import distcp
from support.processes import ROOT


def with_fault(folder, code, everywhere=False):
    """The environment in which each rank of a job, or every process, runs `code` when it starts."""
    lines = [
        (ROOT / "tests/support/site/sitecustomize.py").read_text(),
        "import os",
        f"if {everywhere} or 'RANK' in os.environ:",
        *(f"    {line}" for line in code.splitlines()),
    ]
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    return {"PYTHONPATH": folder, "TMPDIR": folder}


def flip_bit(path, place=None):
    """Flip one bit of a file: of the byte at `place`, or else of the one in the middle."""
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 1
    path.write_bytes(content)


def flip_bit_of_a_tensor(checkpoint):
    """In the largest one of a `torch.save` file, or of a distributed checkpoint's folder."""
    if checkpoint.is_dir():
        path, start, length = max(distcp.read(checkpoint).archives, key=lambda one: one.length)
    else:
        with zipfile.ZipFile(path := checkpoint) as members:
            storages = [one for one in members.infolist() if "/data/" in one.filename]
        largest = max(storages, key=lambda one: one.file_size)
        start, length = largest.header_offset, largest.file_size
    flip_bit(path, start + length // 2)
