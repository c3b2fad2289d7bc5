"""Run commands as a user would, from this environment."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from support.site.fork_server import ANY_PROGRAM, SERVER

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
BIN = Path(sys.executable).parent
PATHS = [ROOT, ROOT / "adapters", ROOT / "recipes", ROOT / "tests", ROOT / "tests/support/site"]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run(*command, env=None, cwd=None, check=True, timeout=300, warm=None):
    """The finished process, with its errors in `stdout`. None unsets a variable.

    `moe-layers`, `torchrun`, fairseq's executables and our `python -m` entries start warm, from
    the fork server, and everything else cold. `warm=True` lets a script or `-c` start warm, and
    `warm=False` starts the command and all its children cold.
    """
    variables = os.environ | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, PATHS)),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "TRITON_INTERPRET": None,
        ANY_PROGRAM: "1" if warm else None,
        SERVER: None if warm is False else os.environ.get(SERVER),
    }
    variables = {k: str(v) for k, v in (variables | (env or {})).items() if v is not None}
    with subprocess.Popen(
        [str(word) for word in command], env=variables, cwd=cwd, text=True, start_new_session=True,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    ) as process:  # fmt: skip
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            try:
                output, _ = process.communicate(timeout=60)
            except subprocess.TimeoutExpired as still:
                os.killpg(process.pid, signal.SIGKILL)
                output = (still.output or b"").decode(errors="replace")
            raise AssertionError(f"{command} hung:\n{output[-6000:]}") from None
    assert not check or process.returncode == 0, output[-6000:]
    return subprocess.CompletedProcess(command, process.returncode, output)


def run_python(code, *arguments, **options):
    return run(sys.executable, "-c", code, *arguments, **options)
