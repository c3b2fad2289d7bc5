"""Run by `moe_layers_fairseq.pth` when fairseq is first imported.

It loads this folder under a name of its own, because fairseq refuses a `--user-dir` whose package
is already imported.
"""

import importlib.util
import sys
from pathlib import Path

NAME = "_moe_fairseq_compat"

if NAME not in sys.modules:
    spec = importlib.util.spec_from_file_location(NAME, Path(__file__).with_name("__init__.py"))
    assert spec and spec.loader
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NAME])
    sys.modules[NAME].install()
