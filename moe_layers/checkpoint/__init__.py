"""Saving, loading and converting."""

import os

ALLOW_VARIABLE = "MOE_LAYERS_ALLOW_CHANGES"


def allowed_changes() -> set[str]:
    """The options that the user has allowed to differ from a checkpoint's."""
    return {name.strip() for name in os.environ.get(ALLOW_VARIABLE, "").split(",")}
