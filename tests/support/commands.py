"""`moe-layers` in this process, which spares each call the imports."""

import contextlib
import io
from unittest import mock

from moe_recipes.cli import main

SMALL = ["model.dim=16", "moe.hidden_dim=8", "train.steps=6", "train.warmup_steps=2"]


def command(*words):
    """What it printed to stdout. It must succeed."""
    with contextlib.redirect_stdout(said := io.StringIO()):
        assert main([str(word) for word in words]) == 0
    return said.getvalue()


def refusal(*words):
    with contextlib.redirect_stderr(said := io.StringIO()):
        assert main([str(word) for word in words]) == 2
    return said.getvalue()


def prepared_command(*words):
    """The host's command for a recipe on a CPU, with its data ready."""
    command("prepare", *words, "train.device=cpu")
    with mock.patch("moe_recipes.run.train._rehearse"):  # the caller runs the host itself
        printed = command("train", *words, "train.device=cpu", "--dry-run")
    return printed.removeprefix("env CUDA_VISIBLE_DEVICES= ").strip()
