"""Time and memory of `moe-layers prepare` on one core and on two, as a Markdown table (Linux).

Each run has a process of its own, and is timed once its imports are done. Both must give the same
files. Memory is the peak above that of the idle process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from moe_recipes.data import samples
from moe_recipes.data.prepared import describe

GPT2 = "openai-community/gpt2"
# The tokenizer, the file, and its megabytes.
CASES = (("bytes", "text.txt", 500), (GPT2, "text.txt", 100), (GPT2, "documents.jsonl", 100))
MEASURE = """
import os, sys
cores, out, text, *settings = sys.argv[1:]
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
import contextlib, io, resource, time
from moe_recipes.cli import main
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
with contextlib.redirect_stdout(io.StringIO()):
    main(["prepare", *settings, f"out={out}-warm"])
    idle, start = peak(), time.perf_counter()
    assert main(["prepare", *settings, f"out={out}", f"data.text={text}"]) == 0
print(time.perf_counter() - start, peak() - idle)
"""


def write_corpus(path, megabytes):
    text = samples.text()
    if path.suffix == ".jsonl":
        documents = (text[start : start + 2000] for start in range(0, len(text), 2000))
        text = "".join(json.dumps({"text": document}) + "\n" for document in documents)
    with path.open("w") as file:
        file.writelines([text] * max(round(megabytes * 1e6 / len(text)), 1))


def measure(cores, corpus, *settings):
    """Return seconds, MiB, and the checksums of the prepared files."""
    out = corpus.with_name(f"run-{cores}")
    found = subprocess.run(
        [sys.executable, "-c", MEASURE, str(cores), out, corpus, *settings], capture_output=True,
        text=True, env=os.environ | {"MOE_LAYERS_CACHE": f"{out}-cache"}, check=False,
    )  # fmt: skip
    if found.returncode:
        sys.exit(found.stderr)
    return *map(float, found.stdout.split()), describe(out / "data").checksums


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="megatron_gpt_tiny", help="it decides the host")
    parser.add_argument("--cores", type=int, default=2, help="to compare with one")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each corpus's size")
    args = parser.parse_args()
    if args.cores not in range(2, len(os.sched_getaffinity(0)) + 1):
        parser.error(f"--cores must be from 2 to the {len(os.sched_getaffinity(0))} available")
    print(f"| tokenizer | corpus | 1 core | {args.cores} cores | speed-up | memory |")
    print("|---" * 6 + "|")
    for tokenizer, name, megabytes in CASES:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(corpus := Path(folder, name), size := megabytes * args.scale)
            (one, _, files), (many, memory, same) = (
                measure(cores, corpus, args.recipe, f"data.tokenizer={tokenizer}")
                for cores in (1, args.cores)
            )
        if files != same:
            sys.exit(f"{tokenizer} gave other files on {args.cores} cores")
        kind = "JSON Lines" if corpus.suffix == ".jsonl" else "one text file"
        print(
            f"| `{tokenizer}` | {size:g} MB, {kind} | {one:.1f} s | {many:.1f} s "
            f"| {one / many:.2f} x | {memory:.0f} MiB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
