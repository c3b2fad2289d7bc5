"""The docs' examples run, and their tables match the code.

Blocks marked `python`, `sh` or `yaml` are run. Unmarked ones need what a test does not have.
"""

import re
import shlex
from pathlib import Path

import pytest
import torch

from moe_layers import inspect_checkpoint, layouts
from moe_recipes import cli
from moe_recipes.recipe.loading import load
from support.commands import command
from support.processes import ROOT, run

NEEDS_RANKS = "init_device_mesh"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, (marked, code) in enumerate(
            re.findall("```(\\w*)\n(.*?)```", page.read_text(), re.S)
        )
        if marked == language
    ]


@pytest.fixture(scope="module")
def after_the_demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    (folder / "adapters").symlink_to(ROOT / "adapters")
    for host, recipe in (("fairseq", "fairseq_lm_tiny"), ("megatron", "megatron_gpt_tiny")):
        command("prepare", recipe, f"out={folder}/runs/demo/{host}")
    return folder


@pytest.mark.parametrize("code", [b for b in blocks("python") if NEEDS_RANKS not in b.values[0]])
def test_python_examples_run(code):
    exec(code, {})


def test_the_fsdp_script_learns_on_four_ranks_and_saves(tmp_path):
    (script,) = [block.values[0] for block in blocks("python") if NEEDS_RANKS in block.values[0]]
    (tmp_path / "train.py").write_text(script)
    flags = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4")
    printed = run("torchrun", *flags, "train.py", cwd=tmp_path, warm=True).stdout
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", printed)]
    assert len(losses) == 5
    assert losses[-1] < 0.8 * losses[0]
    assert inspect_checkpoint(tmp_path / "runs/fsdp").step == 5


@pytest.mark.parametrize("code", blocks("sh"))
@pytest.mark.slow
def test_shell_examples_run(after_the_demo, monkeypatch, code):
    if not code.startswith("moe-layers"):
        assert "loss" in run("bash", "-ec", code, cwd=after_the_demo).stdout
        return
    monkeypatch.chdir(after_the_demo)
    for line in code.splitlines():
        words, _, file = line.partition(" > ")
        printed = command(*shlex.split(words, comments=True)[1:])
        assert printed
        if file:
            Path(file.split()[0]).write_text(printed)


@pytest.mark.parametrize("code", blocks("yaml"))
def test_recipes_load(tmp_path, code):
    (tmp_path / "example.yaml").write_text(code)
    assert load(str(tmp_path / "example.yaml")).out in code


def test_the_other_commands_have_real_flags_and_keys():
    text = "".join(block.values[0] for block in blocks(""))
    lines = [line for line in re.findall(r"^moe-layers (.*)", text, re.M) if "RECIPE" not in line]
    assert len(lines) > 15
    for line in lines:
        args = cli._parser().parse_args(shlex.split(line, comments=True))
        if getattr(args, "recipe", None):
            load(args.recipe, args.overrides)


def test_the_pictures_of_the_layouts_are_true():
    pictures = re.search("```text\n(.*?)```", (ROOT / "docs/attention.md").read_text(), re.S)[1]
    for pair in pictures.split("\n\n"):
        for side in (slice(0, 42), slice(42, None)):
            code, *rows = (line[side].strip() for line in pair.splitlines())
            drawn = [[mark == "#" for mark in row.split()] for row in rows]
            assert eval(code, vars(layouts) | {"torch": torch}).build(1, 10)[0].tolist() == drawn
