"""A pytest plugin: what tests took last time picks the quick ones, and starts long files first.

`make test-durations` rewrites `tests/durations.json`. A test that is not in it counts as quick,
unless it is marked `slow`.
"""

import json
import math
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest

FILE = Path(__file__).parents[1] / "durations.json"
QUICK_SECONDS = 1.0  # for all cases of one test function together
SLOW_SECONDS = 10.0  # a shared fixture this long leaves its tests out
SHORTEST_RECORDED = 0.3


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out what takes long")
    parser.addoption("--record-durations", action="store_true", help=f"update {FILE.name}")


def pytest_configure(config):
    if config.getoption("--record-durations"):
        config.pluginmanager.register(_Recorder())


def name_of(node_id):
    """A test function's package and name. It stays the same when its file is moved."""
    path, _, test = node_id.partition("::")
    folders = [folder for folder in path.split("/")[:-1] if folder != "adapters"]
    return f"{folders[:2][-1] if folders else ''} {test.partition('[')[0]}"


def quick_cases(cases, seconds):
    """As many cases of one function as fit its time, evenly spread. `seconds` is that of one."""
    marked = [case for case in cases if case.get_closest_marker("quick")]
    count = min(len(cases), int(QUICK_SECONDS / seconds)) if seconds else len(cases)
    return marked or [cases[number * len(cases) // count] for number in range(count)]


def _quick(items, known):
    functions, kept = defaultdict(list), set()
    for item in items:
        fixtures = (known.get(f"fixture {name}", 0) for name in item.fixturenames)
        is_left_out = item.get_closest_marker("slow") or item.get_closest_marker("skip")
        if max(fixtures, default=0) < SLOW_SECONDS and not is_left_out:
            functions[item.path, name_of(item.nodeid)].append(item)
    for (_, name), cases in functions.items():
        kept.update(quick_cases(cases, known.get(name, 0)))
    return kept


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield
    known = json.loads(FILE.read_text())
    if config.getoption("--quick"):
        kept = _quick(items, known)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    if hasattr(config, "workerinput"):  # so that xdist's workers end together
        files = Counter()
        for item in items:
            guess = SLOW_SECONDS if item.get_closest_marker("slow") else 0
            files[item.path] += known.get(name_of(item.nodeid), guess)
        for path, name in {(item.path, name) for item in items for name in item.fixturenames}:
            files[path] += known.get(f"fixture {name}", 0)
        items.sort(key=lambda item: -round(files[item.path], 3))


class _Recorder:
    """Keeps the mean of each function's cases, and each shared fixture apart from its tests."""

    def __init__(self):
        self.fixtures, self.cases, self.shared = {}, defaultdict(Counter), {}

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        start = time.monotonic()
        try:
            return (yield)
        finally:
            if fixturedef.scope != "function":
                self.fixtures[f"fixture {fixturedef.argname}"] = time.monotonic() - start

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        report = yield
        report.fixtures, self.fixtures = self.fixtures, {}  # xdist sends it to the controller
        return report

    def pytest_runtest_logreport(self, report):
        fixtures = getattr(report, "fixtures", {})
        for name, seconds in fixtures.items():
            self.shared[name] = max(seconds, self.shared.get(name, 0))
        cases = self.cases[name_of(report.nodeid)]
        cases[report.nodeid] += max(report.duration - sum(fixtures.values()), 0)
        if report.skipped:
            cases[report.nodeid] = float("nan")

    def pytest_sessionfinish(self, session):
        if not hasattr(session.config, "workerinput"):
            write(self.cases, self.shared)


def write(cases, fixtures):
    """`cases` has the seconds of each function's cases, and NaN for those that were skipped."""
    found = {name: seconds for name, seconds in fixtures.items() if seconds >= SHORTEST_RECORDED}
    for name, of_function in cases.items():
        ran = [seconds for seconds in of_function.values() if not math.isnan(seconds)]
        if sum(ran) >= SHORTEST_RECORDED:
            found[name] = sum(ran) / len(ran)
    rounded = {name: float(f"{seconds:.2g}") for name, seconds in sorted(found.items())}
    FILE.write_text(json.dumps(rounded, indent=0) + "\n")
