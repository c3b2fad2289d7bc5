"""What the check runs, most valuable first. A rehearsal has the same steps at small sizes."""

import functools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpu_suite import verdicts
from gpu_suite.environment import ROOT, carried_packages
from gpu_suite.runner import Stage, Step

SECONDS = 460  # with the last step's grace and the clean-up, under 8 minutes
REHEARSAL_SLOWDOWN = 10
PYTHON, CLI = [sys.executable, "-m"], [sys.executable, "-m", "moe_recipes"]
MACHINE, TESTS = "machine", "tests: "
TRAINING, FORWARD = "layer forward + backward", "layer forward"
TUNED = ", tuned"
RECIPES = (
    "fairseq_lm_tiny",
    "megatron_gpt_tiny",
    "fairseq_lm_sparse_tiny",
    "megatron_gpt_window_tiny",
    "megatron_gpt_indexer_tiny",
    "fairseq_translation_tiny",
)
# Named, so that the check fails if one goes missing. Other files are found by their marks.
REQUIRED_TESTS = ("moe_layers/parallel/test_one_rank.py", "moe_layers/test_cuda_graph.py")
# Compiling takes most of a test's time, so the files with many kernels get several processes.
PARTS = {
    "test_every_tile": 3, "test_exact": 3, "test_experts_edges": 2, "test_experts_exact": 3,
    "test_selected": 2, "test_window": 2,
}  # fmt: skip
# Whatever other pytest plugins the machine has, they could only slow a step down or break it.
_NO_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
_SMALL_RECIPE = (
    "model.dim=32 model.layers=2 moe.hidden_dim=16 moe.num_experts=4 train.micro_batches=1 "
    "train.micro_batch=1 train.steps=5 train.warmup_steps=1 train.lr=2e-2 data.sequence_length=32"
)


class Benchmark(NamedTuple):
    """The arguments of `moe-layers bench` on a GPU, and in a rehearsal."""

    on_gpu: str
    rehearsed: str


def _layer(sizes: tuple[int, ...], small: tuple[int, ...], flags: str = "") -> Benchmark:
    shape = "layer --tokens {} --model-dim {} --hidden-dim {} --experts {} --top-k {}"
    return Benchmark(
        *(f"{shape.format(*one)} {flags} --peers grouped_mm" for one in (sizes, small))
    )


def _attention(tokens: int, small: int) -> Benchmark:
    # FlexAttention's default tiles need a block of 128, and on a CPU it has no backward pass.
    return Benchmark(
        f"attention --block 128 --heads 16 --head-dim 128 --tokens {tokens}",
        f"attention --block 128 --heads 1 --head-dim 16 --tokens {small} --forward-only",
    )


def _selecting(layout: str) -> Benchmark:
    common = f"attention --layout {layout} --block 128 --peers dense"
    return Benchmark(
        f"{common} --heads 16 --key-heads 2 --head-dim 128 --tokens 65536 --keys 2048",
        f"{common} --heads 2 --key-heads 1 --head-dim 16 --tokens 256 --keys 512",
    )


_SHORT, LONG, TOP_K = "attention 8,192", "attention 65,536", "TopK 65,536"
_INDEXER = "TopK 65,536 with an indexer"
_SMALL, _DECODING = "layer, small", "layer, decoding"
BENCHMARKS = {
    TRAINING: _layer((32768, 2048, 768, 128, 8), (96, 128, 64, 4, 2)),
    FORWARD: _layer((24576, 1536, 512, 64, 4), (80, 128, 64, 4, 2), "--forward-only"),
    _SMALL: _layer((2048, 512, 128, 64, 8), (64, 32, 16, 4, 2)),
    _DECODING: _layer((16, 2048, 768, 128, 8), (2, 128, 64, 4, 2), "--forward-only"),
    _SHORT: _attention(8192, 256),
    LONG: _attention(65536, 384),
    TOP_K: _selecting("topk"),
    _INDEXER: _selecting("indexer"),
}
# Eagerly, these time Python more than the GPU.
_IN_A_GRAPH = (_SMALL, _DECODING, _SHORT)
# Untuned figures come first: a candidate that has never run may crash or hang.
_TIMED = (
    *(TRAINING, FORWARD, TRAINING + TUNED, FORWARD + TUNED),
    *(_SHORT, _SMALL, TOP_K, _DECODING, LONG, _INDEXER, LONG + TUNED, TOP_K + TUNED),
)


class Plan:
    """The steps of one check.

    Args:
        scratch: An empty folder for their files.
        wheels: The folder that `make gpu-wheels` filled, or None.
        rehearse: Whether to use the CPU, gloo and Triton's interpreter.
    """

    def __init__(self, scratch: Path, wheels: Path | None = None, rehearse: bool = False) -> None:
        self._scratch, self._wheels, self._rehearse = scratch, wheels, rehearse
        self._device = "cpu" if rehearse else "cuda"
        self._no_gpu = {"CUDA_VISIBLE_DEVICES": ""} if rehearse else {}
        self._variables = self._no_gpu | ({"TRITON_INTERPRET": "1"} if rehearse else {})
        self._slowdown = REHEARSAL_SLOWDOWN if rehearse else 1
        self.seconds = SECONDS * self._slowdown

    def stages(self, only: str = "") -> list[Stage]:
        """The set-up, and then the steps in whose names the regular expression `only` is found."""
        untimed = [*map(self._training, RECIPES), *self._compiling(), *self._tests()]
        few_threads = {"OMP_NUM_THREADS": "2"}
        untimed = [step._replace(variables={**step.variables, **few_threads}) for step in untimed]
        # What is timed has the machine to itself.
        work = [Stage(230, untimed), *(Stage(70, [self._timing(name)]) for name in _TIMED)]
        chosen = [
            stage._replace(steps=steps)
            for stage in work
            if (steps := [step for step in stage.steps if re.search(only, step.name)])
        ]
        stages = [*self._set_up(), *chosen] if chosen else []
        return [stage._replace(seconds=stage.seconds * self._slowdown) for stage in stages]

    def _set_up(self) -> Iterator[Stage]:
        if self._wheels:
            target = carried_packages(self._scratch)
            install = [*PYTHON, "gpu_suite.wheels", "install", str(self._wheels), str(target)]
            yield Stage(90, [Step("wheels", install, verdicts.last_line)])
        describe = [*PYTHON, "gpu_suite.machine", *["--rehearse"] * self._rehearse]
        yield Stage(120, [Step(MACHINE, describe, verdicts.last_line)], essential=True)

    def _training(self, recipe: str) -> Step:
        run = self._scratch / recipe
        keys = ["train.precision=bf16", f"train.device={self._device}", f"out={run}"]
        if recipe.startswith("fairseq"):  # on one rank, it starts no process group unless asked
            flags = ["--distributed-no-spawn", "--distributed-init-method", f"file://{run}.store"]
            flags += ["--distributed-backend", "gloo" if self._rehearse else "nccl"]
            flags += ["--disable-validation"] * self._rehearse  # minutes in the interpreter
            keys.append(f"host_args={json.dumps(flags)}")
        if self._rehearse:  # on a GPU the back end stays `auto`, so that the self-checks run too
            keys += [*_SMALL_RECIPE.split(), "moe.backend=triton"]
            keys += ["attention.backend=triton"] * bool(re.search("sparse|window|indexer", recipe))
            keys += ["attention.dense_steps=1", "train.steps=6"] * ("indexer" in recipe)
        judge = functools.partial(verdicts.of_training, run)
        return Step(f"train: {recipe}", [*CLI, "train", recipe, *keys], judge, self._variables)

    def _bench(self, name: str) -> list[str]:
        flags = BENCHMARKS[name].rehearsed if self._rehearse else BENCHMARKS[name].on_gpu
        return f"bench {flags} --dtype bfloat16 --backend triton --device {self._device}".split()

    def _compiling(self) -> Iterator[Step]:
        untuned = {"MOE_LAYERS_CACHE": str(self._scratch / "untuned")}
        for name in (TRAINING, FORWARD, _SMALL, _DECODING, LONG, TOP_K):
            command = [*PYTHON, "gpu_suite.precompile", *self._bench(name)]
            yield Step(f"compile: {name}", command, verdicts.last_line, self._no_gpu | untuned)
        for name in (_SHORT, LONG):  # running it once fills torch.compile's cache
            command = [*CLI, *self._bench(name), "--rounds", "1"]
            yield Step(f"compile: peers of {name}", command, variables=self._variables)

    def _timing(self, name: str) -> Step:
        # Each has a tuning cache of its own, so that no earlier winner enters an untuned figure.
        (folder := self._scratch / re.sub(r"\W+", "-", name)).mkdir(exist_ok=True)
        tuned, command = name.endswith(TUNED), [*CLI, *self._bench(name.removesuffix(TUNED))]
        command += ["--rounds", "1" if self._rehearse else "7", "--json", f"{folder}/figures.json"]
        command += ["--tune"] * tuned
        command += ["--cuda-graph"] * (name in _IN_A_GRAPH and not self._rehearse)
        judge = functools.partial(verdicts.of_benchmark, folder, tuned)
        return Step(name, command, judge, self._variables | {"MOE_LAYERS_CACHE": str(folder)})

    def _tests(self) -> Iterator[Step]:
        folder, marks = ROOT / "tests", r"mark\.gpu|@on_every_backend"
        marked = [file for file in folder.rglob("test_*.py") if re.search(marks, file.read_text())]
        for file in dict.fromkeys([*(folder / name for name in REQUIRED_TESTS), *sorted(marked)]):
            for part in range(parts := 1 if self._rehearse else PARTS.get(file.stem, 1)):
                name = f"{file.parent.name}/{file.stem}" + f" {part + 1}/{parts}" * (parts > 1)
                report = self._scratch / (re.sub(r"\W+", "-", name) + ".xml")
                # A rehearsal runs a sample of the file's other tests.
                marker, share = (
                    ("not gpu", "0/40") if self._rehearse else ("gpu", f"{part}/{parts}")
                )
                command = [*PYTHON, "pytest", "-q", "--tb=short", "--cold", "-p", "pytest_timeout"]
                command += ["-m", marker, f"--part={share}", f"--junitxml={report}", str(file)]
                judge = functools.partial(verdicts.of_tests, report)
                yield Step(TESTS + name, command, judge, self._variables | _NO_PLUGINS)
