"""Fits emerging-optimizers 0.3.0, the only release on PyPI, to each Megatron that we test.

0.16 was written for 0.1, whose arguments had other names, and 0.21 for a later release.
"""

import importlib.util
import sys
import typing

import typing_extensions


def _renaming(function, old, new):
    def call(*arguments, **options):
        return function(*arguments, **{new if k == old else k: v for k, v in options.items()})

    return call


def fit_to_megatron():
    """Call it before Megatron is imported. Without the package, only Muon's tests fail."""
    if importlib.util.find_spec("emerging_optimizers") is None:
        return
    vars(typing).setdefault("override", typing_extensions.override)  # all it needs of Python 3.12
    from emerging_optimizers import soap
    from emerging_optimizers.orthogonalized_optimizers import OrthogonalizedOptimizer as Base
    from emerging_optimizers.orthogonalized_optimizers import muon_utils

    sys.modules["emerging_optimizers.legacy_soap"] = soap
    Base.__init__ = _renaming(Base.__init__, "use_nesterov", "nesterov")
    muon_utils.newton_schulz_tp = _renaming(muon_utils.newton_schulz_tp, "mode", "tp_mode")
