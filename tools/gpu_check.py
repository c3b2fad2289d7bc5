"""Everything that needs a GPU, from a bare checkout, in under 8 minutes.

    python tools/gpu_check.py

It runs the GPU tests, trains both tiny recipes in bf16 where their hosts are importable, tunes the
tiles and runs the benchmarks. It goes on after a failure, and writes one file to send us.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SECONDS, GRACE_SECONDS = 465, 4
PARTS = {"test_experts_exact": 3, "test_exact": 3, "test_every_tile": 2}
COMMAND = [sys.executable, "-m", "moe_recipes"]
DESCRIBE = (
    "import sys, torch, triton; print(sys.version, torch.__version__, triton.__version__, "
    "torch.cuda.get_device_name(), torch.cuda.get_device_capability(), sep='\\n')"
)


class Step(NamedTuple):
    name: str
    command: list
    needs: tuple = ()  # modules; without one, the step is skipped
    wants_json: bool = False


class Stage(NamedTuple):
    """Its steps run side by side, and end by this share of the whole time at the latest."""

    ends_by: float
    steps: list


def gpu_tests():
    """Several processes for each file, since compiling kernels takes most of the time."""
    for file in sorted((ROOT / "tests").rglob("test_*.py")):
        if re.search(r"mark\.gpu|on_every_backend", file.read_text()):
            command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", file]
            parts = PARTS.get(file.stem, 1)
            for part in range(parts):
                name = f"tests of {file.relative_to(ROOT / 'tests')}, {part + 1} of {parts}"
                yield Step(name, [*command, f"--part={part}/{parts}"], ("pytest",))


def recipes(scratch):
    for recipe, host in (("fairseq_lm_tiny", "fairseq"), ("megatron_gpt_tiny", "megatron")):
        keys = ["train.precision=bf16", "train.device=cuda", f"out={scratch / host}"]
        yield Step(recipe, [*COMMAND, "train", recipe, *keys], (host, "numpy", "yaml", "tqdm"))


def bench(name, flags, rounds=5):
    how = f"--dtype bfloat16 --device cuda --tune --rounds {rounds}"
    return Step(name, [*COMMAND, "bench", *f"{flags} {how}".split()], wants_json=True)


def stages(scratch):
    sizes = "layer --peers --tokens {} --model-dim {} --hidden-dim {} --experts {} --top-k {}"
    training, forward = (
        sizes.format(32768, 2048, 768, 128, 8),
        sizes.format(24576, 1536, 512, 64, 4),
    )
    attention = "attention --heads 16 --head-dim 128 --tokens"
    # What is timed runs alone. What a stage leaves of its time goes to the next.
    return [
        Stage(0.05, [Step("machine", [sys.executable, "-c", DESCRIBE])]),
        Stage(0.42, [*gpu_tests(), *recipes(scratch)]),
        Stage(0.60, [bench("layer, forward + backward", training)]),
        Stage(0.70, [bench("layer, forward", f"{forward} --forward-only")]),
        Stage(0.86, [bench("attention at 8,192", f"{attention} 8192")]),
        Stage(1.00, [bench("attention at 65,536", f"{attention} 65536", rounds=3)]),
    ]


def environment(scratch):
    """Stands in for an installation: the packages, the hosts' entry points, fairseq's hook."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (record := scratch / "moe_layers-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: moe-layers\nVersion: 0\n")
    (record / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
            for group, points in project["entry-points"].items()
        )
    )
    # A .pth file is one line of Python among comments.
    hook = ROOT / "adapters/moe_fairseq/compat/moe_layers_fairseq.pth"
    (scratch / "sitecustomize.py").write_text(hook.read_text())
    paths = [scratch, ROOT, ROOT / "adapters", ROOT / "recipes", os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}


def run_step(step, deadline, variables, scratch):
    if missing := [name for name in step.needs if not find_spec(name)]:
        return {"status": "skipped", "output": f"{missing[0]} is not installed"}
    figures, start = scratch / f"{abs(hash(step.name))}.json", time.monotonic()
    command = [*step.command, *(["--json", figures] if step.wants_json else [])]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=variables, start_new_session=True,
            stdin=subprocess.DEVNULL, stdout=output, stderr=output,
        )  # fmt: skip
        try:
            status = "failed" if process.wait(max(deadline - start, 0)) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
            os.killpg(process.pid, signal.SIGINT)  # pytest then prints the failures so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        result = {"status": status, "seconds": round(time.monotonic() - start, 1)}
        result["output"] = output.read()[-20_000:]
    if status == "passed" and re.search(r"^\d+ skipped\b", result["output"], re.M):
        result["status"] = "skipped"  # pytest names those that passed first
    return result | ({"figures": json.loads(figures.read_text())} if figures.exists() else {})


def tuned_tiles(variables):
    code = "from moe_layers.kernels.cache import cache_folder; print(cache_folder())"
    folder = subprocess.run(
        [sys.executable, "-c", code], env=variables, capture_output=True, text=True
    )
    files = sorted(Path(folder.stdout.strip()).glob("tiles-*/*.json"))
    return {file.stem: json.loads(file.read_text()) for file in files}


def check(make_stages, target, seconds=SECONDS):
    """The file is rewritten after each stage. Returns whether nothing failed or ran out of time."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a script's background job
        signal.signal(signal.SIGINT, lambda *_: None)  # which the steps do not inherit
    start, results = time.monotonic(), {}
    with tempfile.TemporaryDirectory() as folder:
        variables = environment(scratch := Path(folder))
        for ends_by, steps in make_stages(scratch):
            arguments = (start + ends_by * seconds, variables, scratch)
            with ThreadPoolExecutor(len(steps)) as pool:
                running = {step.name: pool.submit(run_step, step, *arguments) for step in steps}
            for name, future in running.items():
                results[name] = future.result()
                print(f"{name}: {results[name]['status']}", flush=True)
            report = {"steps": results, "tiles": tuned_tiles(variables)}
            target.write_text(json.dumps(report, indent=1) + "\n")
    return all(result["status"] in ("passed", "skipped") for result in results.values())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    target = parser.parse_args().out.resolve()
    target.write_text("{}\n")  # a path that cannot be written fails now
    passed = check(stages, target)
    print(f"wrote {target}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
