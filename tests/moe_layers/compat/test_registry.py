"""The off switch, and the three kinds of patch."""

import importlib
import math
import sys

import pytest

from moe_layers.compat.imports import overlay
from moe_layers.compat.registry import SKIP_VARIABLES, Registry
from support.processes import run_python


@pytest.fixture
def calls():
    return []


@pytest.fixture
def patches(calls, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path)
    registry = Registry()

    @registry.permanent()
    def lasting():
        calls.append("lasting")

    @registry.scoped(essential=True)
    def needed():
        calls.append("in")
        yield
        calls.append("out")

    @registry.on_import("patched_library")
    def imported(module):
        module.before = 1
        yield
        module.after = module.own + 1

    registry.lasting, registry.needed = lasting, needed
    return registry


@pytest.mark.parametrize("variable", SKIP_VARIABLES)
@pytest.mark.parametrize(
    ("value", "enabled"),
    [
        ("", ["lasting", "needed", "imported"]),
        ("lasting", ["needed", "imported"]),
        ("imported, needed,", ["lasting"]),
        ("all", ["needed"]),
        ("all,needed", []),
    ],
)
def test_the_switch_takes_names_or_all(patches, monkeypatch, variable, value, enabled):
    monkeypatch.setenv(variable, value)
    assert patches.enabled() == enabled


def test_a_permanent_patch_is_applied_once_and_a_scoped_one_each_time(patches, calls):
    for _ in range(2):
        patches.lasting()
        with patches.needed():
            calls.append("body")
    assert calls == ["lasting", *["in", "body", "out"] * 2]
    assert patches.applied == {"lasting", "needed"}


def test_a_skipped_patch_does_nothing_and_an_essential_one_says_so(patches, calls, monkeypatch):
    monkeypatch.setenv("MOE_LAYERS_SKIP_PATCHES", "lasting,needed")
    patches.lasting()
    with pytest.warns(UserWarning, match="the patch needed is switched off"), patches.needed():
        pass
    assert (calls, patches.applied) == ([], set())


def test_a_patch_wraps_the_import_of_its_own_modules_alone(patches, tmp_path, monkeypatch):
    for name in ("patched_library", "other_library"):
        (tmp_path / f"{name}.py").write_text("own = globals().get('before', 0) + 1")
    monkeypatch.syspath_prepend(tmp_path)
    patches.wrap_imports()
    assert importlib.import_module("patched_library").after == 3
    assert importlib.import_module("other_library").own == 1
    del sys.modules["patched_library"], sys.modules["other_library"]


def test_an_overlay_leaves_its_library_unchanged():
    view = overlay(math, pi=3)
    assert (view.pi, view.e, round(math.pi, 2)) == (3, math.e, 3.14)


def test_the_registry_needs_no_torch():
    run_python("import sys, moe_layers.compat.registry; assert 'torch' not in sys.modules")
