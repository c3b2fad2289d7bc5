"""A whole Megatron training step of four microbatches on the fine shape, with and without us."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from moe_megatron import compat
from moe_megatron.recipe.host import MegatronHost
from moe_recipes.data.corpus import Corpus
from moe_recipes.recipe.loading import load

MODEL = (
    "--vocab-size 256 --seq-length 256 --micro-batch-size 8 --global-batch-size 32 --num-layers 2 "
    "--hidden-size 512 --num-attention-heads 8 --swiglu --disable-bias-linear --hidden-dropout 0 "
    "--attention-dropout 0 --num-experts 64 --moe-router-topk 8 --moe-ffn-hidden-size 128 "
    "--moe-aux-loss-coeff 0.01 --moe-token-dispatcher-type allgather --train-iters 100 --lr 1e-4"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    compat.install()
    from megatron.core import parallel_state

    from moe_megatron.pretrain import arguments, setup
    from moe_megatron.pretrain.loop import Run

    with tempfile.TemporaryDirectory() as folder:
        text = Corpus(load("megatron_gpt_tiny")).train()
        MegatronHost().write_text(text, Path(folder, "train"), 256)
        flags, start_ranks = f"--data-path {folder}/train {MODEL}".split(), setup.start_ranks
        # Both models live in one set of groups, so that they can take turns.
        setup.start_ranks = lambda config: parallel_state.is_initialized() or start_ranks(config)
        specs = {"moe-layers": ["--spec", "moe_megatron", "layer_spec"], "Megatron's own": []}
        runs = {name: Run(arguments.parse(flags + spec)) for name, spec in specs.items()}
        times = {name: [] for name in runs}
        for _ in range(rounds + 1):
            for name, run in runs.items():
                start = time.perf_counter()
                run.train_step()
                times[name].append(1e3 * (time.perf_counter() - start))
    for name, (_, *kept) in times.items():
        print(f"{name:<16}{statistics.median(kept):6.0f} ms ({min(kept):.0f}-{max(kept):.0f})")


if __name__ == "__main__":
    main()
