"""Where `moe-layers plan` ranks the layouts that NVIDIA publishes for H100s, as a Markdown table.

Both sides are estimates at the default rates: nothing is timed. The published layouts, batches and
numbers of devices are those of github.com/yanring/Megatron-MoE-ModelZoo at e8650517.
"""

import argparse

from moe_recipes.plan.hardware import Hardware
from moe_recipes.plan.recommending import make_recommendation, read_request

MEMORY = 80 * 2**30
KEYS = ("tensor", "context", "pipeline", "virtual_pipeline", "expert", "expert_tensor")
MIXTRAL = "megatron_mixtral_8x7b"
QWEN = "megatron_qwen3_30b_a3b"
LARGE_MIXTRAL = (
    f"{MIXTRAL} model.layers=56 model.dim=6144 model.heads=48 model.ffn_dim=16384 "
    "moe.hidden_dim=16384"
)
LARGE_QWEN = (
    f"{QWEN} model.layers=94 model.dim=4096 model.heads=64 model.ffn_dim=12288 moe.hidden_dim=1536"
)
# The model, its recipe, devices, sequences in a step, their length, and the sizes of `KEYS`.
PUBLISHED = (
    ("Mixtral 8x7B", MIXTRAL, 64, 256, 4096, (1, 1, 4, 8, 8, 1)),
    ("Mixtral 8x22B", LARGE_MIXTRAL, 128, 256, 4096, (2, 1, 8, 7, 8, 1)),
    ("Qwen3-30B-A3B", QWEN, 32, 256, 4096, (1, 1, 1, 1, 8, 1)),
    ("Qwen3-235B-A22B", LARGE_QWEN, 256, 2048, 4096, (2, 1, 8, 4, 32, 1)),
    ("Qwen3-235B-A22B", LARGE_QWEN, 256, 256, 16384, (4, 1, 8, 4, 8, 1)),
    ("Qwen3-235B-A22B", LARGE_QWEN, 256, 256, 131072, (4, 8, 8, 4, 8, 1)),
)


def best_layouts(words, hardware, count):
    name, *overrides = words
    return make_recommendation(read_request(name, overrides), hardware, count)["layouts"]


def compare(model, recipe, devices, batch, length, sizes):
    """Return the cells of one row of the table."""
    words = [*recipe.split(), f"train.micro_batches={batch}", f"data.sequence_length={length}"]
    ours = best_layouts(words, Hardware(devices, MEMORY), 5)
    fixed = [f"parallel.{key}={size}" for key, size in zip(KEYS, sizes, strict=True)]
    # They recompute no whole layer, so the estimate is of that, whether it fits or not.
    (theirs,) = best_layouts(
        [*words, *fixed, "train.recompute=false"], Hardware(devices, 100 * MEMORY), 1
    )
    splits = [key for key in KEYS if key != "virtual_pipeline"]
    places = (at for at, row in enumerate(ours, 1) if all(row[x] == theirs[x] for x in splits))
    steps = [row["estimated_seconds"]["step"] for row in (theirs, ours[0])]
    return [
        f"{model}, {devices}, {batch} x {length:,}",
        ", ".join(str(ours[0][key]) for key in KEYS) + ", recomputed" * ours[0]["recompute"],
        ", ".join(map(str, sizes)),
        str(next(places, "not in the five")),
        f"{theirs['estimated_bytes']['memory'] / 2**30:.0f}",
        f"{steps[0] / steps[1]:.2f}",
    ]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(
        "| model, devices, batch | our first | published | its place | its GiB | its step x ours |"
    )
    print("|---" * 6 + "|")
    for case in PUBLISHED:
        print(f"| {' | '.join(compare(*case))} |", flush=True)


if __name__ == "__main__":
    main()
