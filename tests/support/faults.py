"""Plant faults: code in the processes that `moe-layers` starts, and damage in files."""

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
