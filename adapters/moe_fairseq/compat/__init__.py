"""Every compatibility patch of fairseq. Its files stay unedited.

`workarounds` makes the official 0.12.2 run on today's Python, torch and numpy. `hooks` lets our
models into the places where fairseq has no extension point.

This package is also loaded outside `moe_fairseq` (see `bootstrap.py`), so its imports are relative.
"""

from .workarounds import PATCHES


def install() -> None:
    """Apply the workarounds to the fairseq modules that are imported from now on."""
    PATCHES.wrap_imports()
