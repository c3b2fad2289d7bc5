"""Both hosts train real text through the Triton kernels, in the interpreter, as through `cpp`.

With FULL_RECIPES=1 (`make test-interpreter`), every tiny recipe runs at its own size.
"""

import os

import pytest

from moe_layers.monitoring.metrics import read_metrics
from support.processes import PATHS, ROOT, run

FULL = os.environ.get("FULL_RECIPES") == "1"
EVERY = sorted(file.stem for file in (ROOT / "recipes").glob("*_tiny.yaml"))
# The sparse recipes run the attention's kernels too. With no warm-up, a wrong gradient shows.
RECIPES = EVERY if FULL else ["fairseq_lm_sparse_tiny", "megatron_gpt_sparse_tiny"]
SMALL = (
    "model.dim=32 model.heads=2 moe.hidden_dim=16 moe.num_experts=4 data.sequence_length=40 "
    "train.micro_batches=1 train.warmup_steps=1"
)


def three_steps(recipe, backend, folder):
    keys = [f"out={folder / backend}", "train.device=cpu", "train.stop_after=3"]
    is_sparse = any(word in recipe for word in ("sparse", "window", "indexer"))
    keys += [f"moe.backend={backend}", *[f"attention.backend={backend}"] * is_sparse]
    keys += ["attention.dense_steps=1"] * ("indexer" in recipe)
    keys += ["host_args=[--disable-validation]"] * ("fairseq" in recipe)  # or it takes minutes
    keys += [] if FULL else SMALL.split()
    path = os.pathsep.join(map(str, [folder, *PATHS]))
    variables = {"TRITON_INTERPRET": 1, "PYTHONPATH": path}
    run("moe-layers", "train", recipe, *keys, env=variables, timeout=2700 if FULL else 300)
    records, _ = read_metrics(folder / backend / "metrics.jsonl")
    assert [record["backend"] for record in records] == 3 * [backend]
    return records


@pytest.mark.parametrize(
    "recipe", [pytest.param(one, marks=[pytest.mark.megatron] * ("gpt" in one)) for one in RECIPES]
)
@pytest.mark.slow
def test_the_third_loss_is_that_of_cpp(tmp_path, recipe):
    usual = (ROOT / "tests/support/site/sitecustomize.py").read_text()
    quicker = "from support import interpreter; interpreter.speed_up()"
    (tmp_path / "sitecustomize.py").write_text(f"{usual}\n{quicker}\n")
    found, expected = (three_steps(recipe, backend, tmp_path) for backend in ("triton", "cpp"))
    print(f"\n{recipe}: third loss {found[2]['loss']:.8f}, and {expected[2]['loss']:.8f} by cpp")
    for step, same_step in zip(found, expected, strict=True):
        assert step["loss"] == pytest.approx(same_step["loss"], abs=1e-4)
        # Adam's first updates hardly depend on the size of a gradient.
        assert step["grad_norm"] == pytest.approx(same_step["grad_norm"], rel=1e-3)
