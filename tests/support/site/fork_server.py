"""Runs the tests' programs in forks of a process that has imported torch and other libraries.

Neither a host nor this project is imported beforehand, so their import hooks, patches and
variables work as in a new process. Arguments, environment, folder, open files, signals, exit
status and Python's shutdown are the program's own. Its pid, parent, process group, resource usage
and `sys.modules` are not: tests of those start cold (see `tests/conftest.py`).

    dispatcher    takes the requests of `sitecustomize.py`; never imports torch
      template    one for each setting of the variables that the libraries read on import
        keeper    one for each request: relays signals and the exit status, and cleans up
          worker  becomes the program

All of them end when their shared standard input does, even if pytest is killed.
"""

import contextlib
import fcntl
import gc
import importlib.machinery
import io
import marshal
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
import warnings
from pathlib import Path

SERVER, ANY_PROGRAM = "TESTS_FORK_SERVER", "TESTS_WARM_START"  # see sitecustomize.py
LIBRARIES = """
    torch torch._dynamo torch.distributed.checkpoint torch.distributed.run torch.distributed.tensor
    torch.utils.tensorboard multiprocessing.managers
    filelock hydra numpy.random omegaconf psutil sacrebleu tqdm wandb yaml
    """
READ_ON_IMPORT = (
    *("ATEN_", "CXX", "HOME", "KMP_", "LANG", "LC_", "LD_", "LOGLEVEL", "MALLOC_", "MKL_"),
    *("OMP_", "OPENBLAS_", "PYTHON", "PYTORCH_", "TORCH", "TRITON_", "WANDB_ERROR", "XDG_"),
)
READ_LATER = (
    *("PYTHONPATH", "PYTHONUNBUFFERED"),
    *("TORCHELASTIC_", "TORCHINDUCTOR_CACHE_DIR", "TORCH_NCCL_"),
)
MOST_TEMPLATES = 8
LONGEST_REQUEST = 2**20
LIFELINE = 0


@contextlib.contextmanager
def running(has_gpu):
    """Starts the dispatcher, and yields the address for the variable `SERVER`."""
    # Not under TMPDIR, which may be too long for a socket's name.
    with (
        tempfile.TemporaryDirectory(prefix="fork-server-", dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(address := f"{folder}/socket")
        listener.listen(128)
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
        environment.pop(SERVER, None)
        role = "dispatcher beside a GPU" if has_gpu else "dispatcher"
        with _start(role, listener, environment, stdin=subprocess.PIPE):
            listener.close()
            yield address


def _start(role, channel, environment, **options):
    return subprocess.Popen(
        [sys.executable, "-P", __file__, role, str(channel.fileno())],
        pass_fds=[channel.fileno()], env=environment, cwd="/", start_new_session=True,
        stdout=subprocess.DEVNULL, **options,
    )  # fmt: skip


def _is_ready(channel):
    """Waits for a message. False when the tests have ended."""
    return LIFELINE not in select.select([channel, LIFELINE], [], [])[0]


def _read_on_import(environment):
    return {
        name: value
        for name, value in sorted(environment.items())
        if name.startswith(READ_ON_IMPORT) and not name.startswith(READ_LATER)
    }


def _dispatch(listener, has_gpu):
    import sitecustomize

    traits, templates, started = sitecustomize.inherited_traits(), {}, []
    common = {name: os.environ[name] for name in os.environ.keys() - _read_on_import(os.environ)}
    while _is_ready(listener):
        # A client may be killed at any moment.
        with listener.accept()[0] as client, contextlib.suppress(OSError, EOFError):
            request = marshal.loads(client.recv(LONGEST_REQUEST, socket.MSG_PEEK))
            # CUDA does not survive a fork, so whoever could see a GPU starts cold.
            sees_gpu = has_gpu and request["environment"].get("CUDA_VISIBLE_DEVICES") != ""
            if sees_gpu or request["traits"] != traits:
                client.recv(LONGEST_REQUEST)
                client.send(b"cold")
                continue
            variables = _read_on_import(request["environment"])
            # Real ranks hash strings differently, and forks of one template would not.
            is_odd = request["environment"].get("RANK", "").endswith((*"13579",))
            if not (channel := templates.pop(key := (repr(variables), is_odd), None)):
                channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                with theirs:
                    environment = common | variables | {"CUDA_VISIBLE_DEVICES": ""}
                    started.append(_start("template", theirs, environment))
            socket.send_fds(channel, [b"."], [client.fileno()])
            templates[key] = channel
        if len(templates) > MOST_TEMPLATES:
            templates.pop(next(iter(templates))).close()  # the one that was used longest ago
    for template in started:
        template.wait()


def _serve(channel):
    """Returns in each worker, with its request."""
    before = dict(os.environ)
    for name in LIBRARIES.split():
        with contextlib.suppress(ImportError):  # a program that needs it will say so
            importlib.import_module(name)
    set_by_imports = dict(os.environ.items() - before.items())
    gc.collect()
    gc.freeze()
    while _is_ready(channel) and (received := socket.recv_fds(channel, 1, 1)[1]):
        with socket.socket(fileno=received[0]) as client:
            if not _fork():
                channel.close()
                request = _keep(client)
                request["environment"] = set_by_imports | request["environment"]
                break
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    else:
        with contextlib.suppress(ChildProcessError):
            while os.wait():
                pass
        os._exit(0)
    return request


def _fork():
    # Python 3.12 warns of OpenBLAS's idle threads, which that library itself stops for a fork.
    with warnings.catch_warnings(action="ignore"):
        return os.fork()


def _hides_a_library(request):
    """Whether the program's own path would find another module than one that is imported here."""
    folders = [_first_path(request), *request["path"]]
    folders = [str(Path(request["folder"], one)) for one in folders if one not in sys.path]
    names = {name.partition(".")[0] for name in sys.modules} - {"__main__", "sitecustomize"}
    specs = (importlib.machinery.PathFinder.find_spec(name, folders) for name in names)
    return any(spec and spec.loader for spec in specs)


def _first_path(request):
    first = request["words"][0]
    script = Path(request["folder"], first).resolve()
    return {"-c": "", "-m": request["folder"]}.get(first, str(script.parent))


def _keep(client):
    """Returns in the worker alone."""
    message, descriptors, _, _ = socket.recv_fds(client, LONGEST_REQUEST, 250)
    request = marshal.loads(message) | {"received": descriptors}
    if _hides_a_library(request):
        client.send(b"cold")
        os._exit(0)
    if not (worker := _fork()):
        os.setsid()
        return request
    for descriptor in descriptors:
        os.close(descriptor)

    def relay_signals():
        with contextlib.suppress(OSError):
            client.send(b"warm")
            while _is_ready(client) and (number := client.recv(32)):
                send(int(number))
        send(signal.SIGKILL)

    def send(number):
        with not_reaped:
            os.kill(worker, number)

    not_reaped = threading.Lock()  # afterwards its pid may be another's
    threading.Thread(target=relay_signals, daemon=True).start()
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    not_reaped.acquire()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with contextlib.suppress(OSError):
        client.send(b"%d" % status)
    os._exit(0)


def _take_files(request):
    """Each of the client's descriptors gets the number that it has there."""
    numbers = request["descriptors"]
    aside = [fcntl.fcntl(one, fcntl.F_DUPFD, max(numbers) + 1) for one in request["received"]]
    for one in request["received"]:
        os.close(one)
    for one, number in zip(aside, numbers, strict=True):
        os.dup2(one, number)
        os.close(one)
    # The old streams remember what kind of file they were opened on.
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old, direct = getattr(sys, name), request["unbuffered"] and number > 0
        file = os.fdopen(number, "wb" if number else "rb", 0 if direct else -1, closefd=False)
        by_line = not direct and (name == "stderr" or file.isatty())
        new = io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, direct)
        new.mode = old.mode
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _become(request):
    import numpy
    import torch

    _take_files(request)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    # Two new processes never draw the same numbers by accident.
    torch.default_generator.seed()
    numpy.random.seed()
    first, *rest = request["words"]
    sys.orig_argv, sys.path[:] = [sys.executable, first, *rest], request["path"]
    sys.argv = [first, *rest[first in ("-c", "-m") :]]
    importlib.invalidate_caches()
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")
    sys.path.insert(0, _first_path(request))

    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-m":
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = str(Path(first).absolute())
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    if sys.argv[1] == "template":
        _become(_serve(socket.socket(fileno=int(sys.argv[2]))))
    else:
        _dispatch(socket.socket(fileno=int(sys.argv[2])), has_gpu="GPU" in sys.argv[1])
