"""Where things lie in the repository. `make lint` checks the directions of imports."""

import ast
import re
from urllib.parse import unquote

import pytest

from support.processes import ROOT

MOST_MODULES = 8
# Each folder of tests, and the source that it mirrors.
MIRRORS = {
    "tests/moe_layers": "moe_layers",
    "tests/adapters": "adapters",
    "tests/recipes": "recipes/moe_recipes",
    "tests/tools": "tools",
}
SOURCES = sorted(
    file for top in (*MIRRORS.values(), "benchmarks") for file in (ROOT / top).rglob("*.py")
)
PAGES = [
    *ROOT.glob("*.md"),
    *sorted(page for top in ("docs", "tests") for page in (ROOT / top).rglob("*.md")),
]


def named(path):
    return str(path.relative_to(ROOT))


def test_no_package_has_more_than_eight_loose_modules():
    packages = [file.parent for file in SOURCES if file.name == "__init__.py"]
    counts = {
        named(package): sum(not file.name.startswith("__") for file in package.glob("*.py"))
        for package in packages
    }
    assert "moe_layers/kernels" in counts
    assert {name: count for name, count in counts.items() if count > MOST_MODULES} == {}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_only_tests_and_compatibility_patches_use_mock():
    users = [
        named(file)
        for file in SOURCES
        if any(name.startswith("unittest") for name in imports_of(file))
    ]
    assert [name for name in users if "/compat/" not in name] == []


def test_each_folder_of_tests_mirrors_one_of_the_source():
    def source_of(folder):
        for tests, source in MIRRORS.items():
            if folder.is_relative_to(ROOT / tests):
                return ROOT / source / folder.relative_to(ROOT / tests)
        return None

    folders = {file.parent for file in (ROOT / "tests").glob("*/**/test_*.py")}
    sources = {file.parent for file in SOURCES}
    assert folders
    assert sorted(named(folder) for folder in folders if source_of(folder) not in sources) == []


def anchors_of(page):
    prose = re.sub("```.*?```", "", page.read_text(), flags=re.S)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_relative_links_resolve(page):
    prose, broken = re.sub("```.*?```", "", page.read_text(), flags=re.S), []
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / unquote(name) if name else page
        # A folder that was moved may leave its bytecode behind.
        inside = [one for one in target.rglob("*") if one.is_file() and one.suffix != ".pyc"]
        if not (target.is_file() or inside) or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{name}#{anchor}".rstrip("#"))
    assert broken == []
