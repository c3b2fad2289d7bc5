"""The progress bar of preparing and training."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(label: str, total: int, **options: Any) -> Any:
    """Return a tqdm bar with these `options`. In a log file it is drawn only every 5 seconds."""
    return tqdm(desc=label, total=total, mininterval=0.1 if sys.stderr.isatty() else 5, **options)
