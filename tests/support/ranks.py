"""Worker processes that stay up for many cases: the ranks of one gloo job, on loopback."""

import contextlib
import datetime
import importlib
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, Pipe, wait

import torch
import torch.distributed as dist

from support.processes import LOOPBACK, PATHS
from support.site.fork_server import ANY_PROGRAM


def _reuse_groups():
    """Every case asks for new groups, and each gloo group keeps a thread that polls for ever."""
    create, made = dist.new_group, {}

    def new_group(ranks=None, timeout=None, *arguments, **options):
        members = sorted(ranks or range(dist.get_world_size()))
        if (key := (*members, timeout)) not in made:
            made[key] = create(members, timeout)
        return made[key]

    dist.new_group = dist.distributed_c10d.new_group = new_group


def _serve(rank, size, pipe, store):
    _reuse_groups()
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=120), world_size=size, rank=rank
    )
    while True:
        module, function, arguments, options = pipe.recv()
        before = dict(os.environ)
        try:
            answer = True, getattr(importlib.import_module(module), function)(*arguments, **options)
        except BaseException:
            answer = False, traceback.format_exc()
        os.environ.clear()
        os.environ.update(before)
        torch.save(answer, file := io.BytesIO())
        pipe.send_bytes(file.getvalue())


class _OtherModule:
    def __init__(self, ranks, module):
        self._ranks, self._module = ranks, module

    def __getattr__(self, function):
        return self._ranks._function(self._module, function)


class Ranks:
    """`ranks.function(...)` runs `module.function(...)` on every rank, and lists the results."""

    def __init__(self, size, module, timeout=180, path=()):
        self.size, self._module, self._timeout = size, module, timeout
        self._path = [*path, *PATHS]
        self._workers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, pipe in self._workers:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            pipe.close()
        if self._workers:
            self._folder.cleanup()
        self._workers = []

    def _start(self):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([*map(str, self._path), os.environ["PYTHONPATH"]]),
            "GLOO_SOCKET_IFNAME": LOOPBACK,
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            ANY_PROGRAM: "1",
        }
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = Pipe()
            arguments = (rank, self.size, theirs.fileno(), f"{self._folder.name}/store")
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, *map(str, arguments)], env=environment,
                stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that its own children end with it
            )  # fmt: skip
            theirs.close()
            self._workers.append((process, ours))

    def of(self, module):
        """The same workers, for the functions of another module."""
        return _OtherModule(self, module)

    def __getattr__(self, function):
        return self._function(self._module, function)

    def _function(self, module, function):
        def call(*arguments, **options):
            if not self._workers:
                self._start()
            try:
                return self._call((module, function, arguments, options))
            except BaseException:
                self.__exit__()  # the other ranks may be stuck in a collective
                raise

        return call

    def _call(self, request):
        pipes, results = [pipe for _, pipe in self._workers], {}
        for pipe in pipes:
            # `send` would pass tensors through shared memory, which only its own children can open.
            pipe.send_bytes(pickle.dumps(request))
        deadline = time.monotonic() + self._timeout
        while len(results) < self.size:
            ready = wait(pipes, deadline - time.monotonic())
            assert ready, f"{request[1]} hung"
            for pipe in ready:
                succeeded, value = torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)
                assert succeeded, f"rank {pipes.index(pipe)}: {value}"
                results[pipe] = value
        return [results[pipe] for pipe in pipes]


if __name__ == "__main__":
    rank, size, descriptor = map(int, sys.argv[1:4])
    os.set_inheritable(descriptor, False)
    _serve(rank, size, Connection(descriptor), store=sys.argv[4])
