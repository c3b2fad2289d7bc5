"""Silence what the hosts print on import and in use, which would bury a short command's output."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Suppress stdout, logging up to WARNING, and all warnings but those of moe-layers."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            warnings.filterwarnings("default", "moe-layers: ")
            yield
    finally:
        logging.disable(before)
