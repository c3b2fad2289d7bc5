"""Worker processes that stay up for many cases: the ranks of one gloo job, on loopback."""

import contextlib
import datetime
import importlib
import io
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist


def _reuse_groups():
    """Every case asks for new groups, and each gloo group keeps a thread that polls for ever."""
    create, made = dist.new_group, {}

    def new_group(ranks=None, *arguments, **options):
        key = tuple(sorted(ranks or range(dist.get_world_size())))
        if key not in made:
            made[key] = create(list(key))
        return made[key]

    dist.new_group = dist.distributed_c10d.new_group = new_group


def _serve(rank, size, store, pipe):
    os.setsid()  # so that its own children end with it
    _reuse_groups()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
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


class Ranks:
    """`ranks.function(...)` runs `module.function(...)` on every rank, and lists the results."""

    def __init__(self, size, module, timeout=180):
        self.size, self._module, self._timeout = size, module, timeout
        self._workers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, _pipe in self._workers:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        if self._workers:
            self._folder.cleanup()
        self._workers = []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo"])  # so that it is imported once
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, f"{self._folder.name}/store", theirs)
            process = context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def __getattr__(self, function):
        def call(*arguments, **options):
            if not self._workers:
                self._start()
            try:
                return self._call((self._module, function, arguments, options))
            except BaseException:
                self.__exit__()  # the other ranks may be stuck in a collective
                raise

        return call

    def _call(self, request):
        pipes, results = [pipe for _, pipe in self._workers], {}
        for pipe in pipes:
            pipe.send(request)
        deadline = time.monotonic() + self._timeout
        while len(results) < self.size:
            ready = wait(pipes, deadline - time.monotonic())
            assert ready, f"{request[1]} hung"
            for pipe in ready:
                succeeded, value = torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)
                assert succeeded, f"rank {pipes.index(pipe)}: {value}"
                results[pipe] = value
        return [results[pipe] for pipe in pipes]
