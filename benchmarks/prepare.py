"""Time and memory of `moe-layers prepare` at two sizes of corpus, each in a process of its own."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from moe_recipes.data import samples

MEASURE = """
import contextlib, io, resource, sys, time
from moe_recipes.cli import main
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
folder, *settings = sys.argv[1:]
with contextlib.redirect_stdout(io.StringIO()):
    main(["prepare", *settings, f"out={folder}/warm"])
    idle, start = peak(), time.perf_counter()
    assert main(["prepare", *settings, f"out={folder}/run", f"data.text={folder}/text"]) == 0
print(f"{time.perf_counter() - start:.1f} s, {peak() - idle:.0f} MiB")
"""


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    text = samples.text()
    for recipe in ("fairseq_lm_tiny", "megatron_gpt_tiny"):
        for tokenizer, megabytes in (("bytes", 100), ("openai-community/gpt2", 5)):
            for size in (megabytes, 10 * megabytes):
                with tempfile.TemporaryDirectory() as folder:
                    with Path(folder, "text").open("w") as file:
                        file.writelines([text] * round(size * 1e6 / len(text)))
                    command = [sys.executable, "-c", MEASURE, folder, recipe]
                    found = subprocess.run(
                        [*command, f"data.tokenizer={tokenizer}"], capture_output=True, text=True,
                        env=os.environ | {"MOE_LAYERS_CACHE": folder}, check=True,
                    )  # fmt: skip
                print(f"{recipe}, {tokenizer}, {size} MB: {found.stdout.strip()}", flush=True)


if __name__ == "__main__":
    main()
