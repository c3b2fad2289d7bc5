"""The hosts say much, on import and in use, that does not concern a short command."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            warnings.filterwarnings("default", "moe-layers: ")
            yield
    finally:
        logging.disable(before)
