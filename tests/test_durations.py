"""Which tests `make test-quick` runs."""

import json

import pytest

from support import durations
from support.processes import run_python

TESTS = """
import pytest, time

@pytest.fixture(scope="module")
def costly(): time.sleep(0.4)

def test_new(): pass
def test_long(): pass
def test_with_a_costly_fixture(costly): pass
@pytest.mark.parametrize("case", range(8))
def test_many(case): pass
@pytest.mark.quick
def test_long_but_wanted(): time.sleep(0.4)
@pytest.mark.slow
def test_new_but_slow(): pass
"""
PYTEST = """
import pathlib, sys, pytest
from support import durations
durations.FILE = pathlib.Path("durations.json")
sys.exit(pytest.main(["-q", "-W", "ignore", *sys.argv[1:]], plugins=[durations]))
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_some.py").write_text(TESTS)
    known = {"long": 2, "many": 0.5, "long_but_wanted": 9}
    known = {f"tests test_{name}": seconds for name, seconds in known.items()}
    (tmp_path / "durations.json").write_text(json.dumps(known | {"fixture costly": 99}))
    return tmp_path


def test_new_tests_and_the_cases_that_fit_are_quick(project):
    listed = run_python(PYTEST, "--quick", "--collect-only", cwd=project).stdout.split()
    names = [word.partition("::test_")[2] for word in listed if "::" in word]
    assert names == ["new", "many[0]", "many[4]", "long_but_wanted"]


def test_a_recording_keeps_a_shared_fixture_apart(project):
    run_python(PYTEST, "--record-durations", cwd=project)
    known = json.loads((project / "durations.json").read_text())
    assert min(known["fixture costly"], known["tests test_long_but_wanted"]) >= 0.4
    assert known["fixture costly"] != 99


def test_a_name_outlasts_a_move_within_its_package():
    paths = ["moe_fairseq/test_a.py", "moe_fairseq/model/test_b.py", "moe_megatron/test_a.py"]
    names = [durations.name_of(f"tests/adapters/{path}::test_it[1]") for path in paths]
    assert names == ["moe_fairseq test_it", "moe_fairseq test_it", "moe_megatron test_it"]
