"""A warm start differs from a cold one in nothing that the other tests rely on."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from support.processes import PATHS, run, run_python
from support.site import fork_server

pytestmark = [pytest.mark.warm, pytest.mark.skipif(sys.platform != "linux", reason="no server")]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
IS_WARM = "import sys; print('torch' in sys.modules)"
DESCRIBE = """
import atexit, json, os, sys, tempfile
was_warm, folder = "torch" in sys.modules, tempfile.gettempdir()
ours = [name for name in sys.modules if name.startswith(("moe_", "fairseq", "megatron"))]
import torch
seen = [__name__, sys.argv, sys.path, os.getcwd(), folder, os.environ["WORD"], ours]
seen += [torch.get_num_threads(), sys.stdout.encoding, sys.stdout.write_through, sys.stdin.read()]
atexit.register(print, json.dumps([was_warm, seen]))
sys.exit(3)
"""
WAIT = """
import os, subprocess, sys, time
assert "torch" in sys.modules
print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, flush=True)
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def with_a_server(request):
    if request.config.getoption("--cold"):
        pytest.skip("no server")


def started_warm(code, **variables):
    environment = os.environ | NO_GPU | variables | {fork_server.ANY_PROGRAM: "1"}
    return subprocess.Popen(
        [sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True
    )


def have_ended(processes):
    for _ in range(600):
        _, processes = psutil.wait_procs(processes, timeout=0.1)
        if all(one.status() == psutil.STATUS_ZOMBIE for one in processes if one.is_running()):
            return True
    return False


@pytest.mark.parametrize("words", [["-c", DESCRIBE], ["-m", "program"], ["program.py"]], ids="cms")
@pytest.mark.slow
def test_a_program_sees_the_same_either_way(tmp_path, words):
    (tmp_path / "program.py").write_text(DESCRIBE)
    env = NO_GPU | {"WORD": "é", "TMPDIR": tmp_path, "OMP_NUM_THREADS": 1, "PYTHONUNBUFFERED": None}
    command = [sys.executable, *words, "a b", "-x"]
    warm, cold = (run(*command, env=env, cwd=tmp_path, check=False, warm=w) for w in (True, False))
    assert warm.returncode == cold.returncode == 3, warm.stdout
    (was_warm, seen), (cold_was_warm, expected) = json.loads(warm.stdout), json.loads(cold.stdout)
    assert (was_warm, cold_was_warm) == (True, False)
    assert seen == expected


@pytest.mark.slow
def test_ranks_share_no_random_numbers_and_neighbours_no_hash_seed():
    code = "import numpy, random, torch; print(hash('a'), "
    code += "torch.rand(1, dtype=float).item(), numpy.random.rand(), random.random())"
    env = NO_GPU | {"OMP_NUM_THREADS": 1, "PYTHONHASHSEED": None}
    ranks = [run_python(code, env=env | {"RANK": n}, warm=True).stdout.split() for n in range(3)]
    assert len({number for rank in ranks for number in rank[1:]}) == 9
    assert ranks[0][0] != ranks[1][0]


def test_what_is_not_one_of_our_programs_starts_cold_with_its_children(tmp_path):
    (tmp_path / "torchrun").write_text(IS_WARM)
    assert run(sys.executable, tmp_path / "torchrun", env=NO_GPU).stdout == "True\n"
    parent = f"{IS_WARM}; import subprocess; subprocess.run([sys.executable, 'torchrun'])"
    assert run_python(parent, env=NO_GPU, cwd=tmp_path).stdout.split() == ["False"] * 2
    assert run_python(parent, env=NO_GPU, cwd=tmp_path, warm=True).stdout.split() == ["True"] * 2


@pytest.mark.cold
def test_a_cold_test_has_no_server():
    assert run_python(IS_WARM, env=NO_GPU, warm=True).stdout == "False\n"


def test_other_limits_or_libraries_start_cold(tmp_path):
    limited = ["sh", "-c", 'ulimit -f 999; exec "$@"', "-", sys.executable, "-c", IS_WARM]
    assert run(*limited, env=NO_GPU, warm=True).stdout == "False\n"
    (tmp_path / "yaml.py").touch()
    env = NO_GPU | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, *PATHS]))}
    assert run_python(IS_WARM, env=env, warm=True).stdout == "False\n"


def test_whoever_could_see_a_gpu_starts_cold():
    with fork_server.running(has_gpu=True) as address:
        env = {fork_server.SERVER: address, "CUDA_VISIBLE_DEVICES": None}
        assert run_python(IS_WARM, env=env, warm=True).stdout == "False\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_program_and_leaves_nothing(number):
    with started_warm(WAIT) as process:
        family = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
        process.send_signal(number)
    assert (process.returncode, len(family)) == (-number, 2)
    assert have_ended(family)


def test_nothing_outlives_the_server():
    with fork_server.running(has_gpu=False) as address:
        process = started_warm(WAIT, **{fork_server.SERVER: address})
        worker, child = (psutil.Process(int(pid)) for pid in process.stdout.readline().split())
        family = [worker, child, *worker.parents()[:3]]
    with process:
        assert process.wait(60) == -signal.SIGKILL
    assert have_ended(family)
