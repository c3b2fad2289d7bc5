"""Lets Megatron validate a cluster's command on any machine."""

import os
from collections.abc import Iterator, Mapping
from unittest import mock

from moe_layers.compat.registry import patches_of

PATCHES = patches_of("megatron")


@PATCHES.scoped()
def pretended_cluster(variables: Mapping[str, str]) -> Iterator[None]:
    """Its validation asks for the version of Transformer Engine, and reads the environment.

    Args:
        variables: The environment within the context.
    """
    from megatron.core import utils

    with (
        mock.patch.object(utils, "_te_version", utils.PkgVersion("99")),
        mock.patch.dict(os.environ, variables, clear=True),
    ):
        yield
