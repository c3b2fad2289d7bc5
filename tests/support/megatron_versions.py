"""Both supported versions of Megatron: `tools/setup-venv` puts the newest beside the pinned one."""

import contextlib
import os
import sys
from importlib.metadata import version
from pathlib import Path

from support.processes import PATHS
from support.ranks import Ranks

NEWEST = "0.21.0"
INSTALLED = version("megatron-core")
VERSIONS = list(dict.fromkeys([INSTALLED, NEWEST]))


class Megatron(contextlib.ExitStack):
    """One version. `env` is for `support.processes.run`; `ranks(size)` lives as long as this."""

    def __init__(self, number):
        super().__init__()
        self.is_newest, self._ranks = number == NEWEST, {}
        self._path = [] if number == INSTALLED else [Path(sys.prefix) / "newest-megatron"]
        assert all(map(Path.is_dir, self._path)), f"{self._path} is missing: run `make setup`"
        self.env = {"PYTHONPATH": os.pathsep.join(map(str, self._path + PATHS))}

    def ranks(self, size):
        if size not in self._ranks:
            workers = Ranks(size, "support.megatron_cases", path=self._path)
            self._ranks[size] = self.enter_context(workers)
        return self._ranks[size]

    def keep_one_rank(self):
        """Idle gloo jobs cost time and memory."""
        for size in self._ranks.keys() - {1}:
            self._ranks[size].__exit__()
