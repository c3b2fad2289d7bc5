"""The docs' examples run, and their links and tables match the code.

Blocks marked `python` or `sh` are run. Unmarked blocks need something that a test does not have.
"""

import re

import pytest
import torch

from moe_layers import layouts
from moe_recipes.hosts import find_host
from moe_recipes.loading import load
from moe_recipes.schema import KEYS
from moe_recipes.text import load_corpus
from support.processes import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.fixture(scope="module")
def after_the_demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    (folder / "adapters").symlink_to(ROOT / "adapters")
    for host in ("fairseq", "megatron"):
        (data := folder / "runs/demo" / host / "data").mkdir(parents=True)
        find_host(host).write_data(load_corpus(load("fairseq_lm_tiny")), data)
    return folder


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code):
    exec(code, {})


@pytest.mark.parametrize("code", blocks("sh"))
def test_shell_examples_train(after_the_demo, code):
    assert "loss" in run("bash", "-ec", code, cwd=after_the_demo).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_recipe_key_is_documented():
    text = "".join(
        (ROOT / f"docs/{page}.md").read_text()
        for page in ("recipes", "layer", "routing", "attention")
    )
    spellings = {key: (key, key.partition(".")[2], key[key.find(".") :]) for key in KEYS}
    assert [key for key in KEYS if not any(f"`{name}`" in text for name in spellings[key])] == []


def test_the_pictures_of_the_layouts_are_true():
    pictures = re.search("```text\n(.*?)```", (ROOT / "docs/attention.md").read_text(), re.S)[1]
    for pair in pictures.split("\n\n"):
        for side in (slice(0, 42), slice(42, None)):
            code, *rows = (line[side].strip() for line in pair.splitlines())
            drawn = [[mark == "#" for mark in row.split()] for row in rows]
            assert eval(code, vars(layouts) | {"torch": torch}).build(1, 10)[0].tolist() == drawn
