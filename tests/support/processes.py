"""Run commands as a user would, from this environment."""

import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
BIN = Path(sys.executable).parent


def run(*command, env=None, cwd=None, check=True, timeout=300):
    """The finished process, with its errors in `stdout`. None unsets a variable."""
    paths = [ROOT, ROOT / "adapters", ROOT / "recipes", ROOT / "tests", ROOT / "tests/support/site"]
    variables = os.environ | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TRITON_INTERPRET": None,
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
            output, _ = process.communicate()
            raise AssertionError(f"{command} hung:\n{output[-6000:]}") from None
    assert not check or process.returncode == 0, output[-6000:]
    return subprocess.CompletedProcess(command, process.returncode, output)


def run_python(code, *arguments, **options):
    return run(sys.executable, "-c", code, *arguments, **options)
