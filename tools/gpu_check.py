"""Everything that needs a GPU, from a bare checkout, offline, in under 8 minutes.

It trains the tiny recipes in bf16, runs the GPU tests, and times the kernels untuned and tuned.
It goes on after a failure, prints its tables last, and writes one file. See docs/gpu.md.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

from gpu_suite.environment import ROOT, environment
from gpu_suite.plan import Plan
from gpu_suite.runner import Result, run_stages
from gpu_suite.summary import failures, summary

WHEELS = ROOT / "gpu-wheels"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu-results.json"), help="default: %(default)s")
    add("--wheels", type=Path, help="what `make gpu-wheels` filled (default: gpu-wheels, if there)")
    add("--only", metavar="REGEX", default="", help="run only the steps with this in their name")
    add("--rehearse", action="store_true", help="on a CPU, at small sizes, in Triton's interpreter")
    return parser


def main(arguments: list[str] | None = None) -> int:
    """Run the check. Returns 0 if every step passed, and 1 otherwise."""
    args = (parser := _parser()).parse_args(arguments)
    if args.wheels and not any(args.wheels.glob("*.whl")):
        parser.error(f"--wheels {args.wheels} holds no wheels: fill it with `make gpu-wheels`")
    wheels = args.wheels.resolve() if args.wheels else WHEELS if WHEELS.is_dir() else None

    def save(results: dict[str, Result]) -> None:
        report = {"summary": summary(results, args.rehearse).splitlines(), "steps": results}
        args.out.write_text(json.dumps(report, indent=1) + "\n")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        plan = Plan(scratch := Path(folder), wheels, args.rehearse)
        try:
            if not (stages := plan.stages(args.only)):
                parser.error(f"--only {args.only} matches no step: try train, tests or layer")
            args.out.open("a").close()
        except re.error as error:
            parser.error(f"--only {args.only} is no regular expression: {error}")
        except OSError as error:
            parser.error(f"--out {args.out} cannot be written ({error.strerror}): use another")
        results = run_stages(stages, plan.seconds, environment(scratch), save)
    print(f"wrote {args.out}\n\n{summary(results, args.rehearse)}")
    return 1 if failures(results, args.rehearse) else 0


if __name__ == "__main__":
    sys.exit(main())
