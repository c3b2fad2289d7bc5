"""Run by every Python process that a test starts.

One of our programs asks the fork server (`fork_server.py`) to run it in a process that has torch
imported already. It then only stands in for that process: it passes signals on, and ends alike.
"""

import atexit
import gc
import os
import sys

# Collecting garbage is a quarter of importing torch.
gc.set_threshold(200_000, 20, 20)
atexit.register(gc.freeze)

SERVER = "TESTS_FORK_SERVER"  # its socket. Without it, every start is cold.
ANY_PROGRAM = "TESTS_WARM_START"  # set for one process, which may then be any script or `-c`
EXECUTABLES = ("moe-layers", "torchrun", "fairseq-")
MODULES = ("moe_recipes", "moe_megatron", "moe_fairseq", "torch.distributed.run")


def inherited_traits():
    """What a fork would take from the server, and so must be the same there."""
    with open("/proc/self/status") as status, open("/proc/self/limits") as limits:  # noqa: PTH123
        kept = ("Umask", "Uid", "Gid", "SigBlk", "SigIgn", "Cpus_allowed")
        return [sys.prefix, limits.read(), *(line for line in status if line.startswith(kept))]


def _may_start_warm(words):
    if os.environ.pop(ANY_PROGRAM, None):
        return words[0] in ("-c", "-m") or not words[0].startswith("-")
    if words[0] == "-m":
        return words[1].startswith(MODULES)
    return words[0].rpartition("/")[2].startswith(EXECUTABLES)


def _open_descriptors():
    listed = os.listdir("/proc/self/fd")  # noqa: PTH208
    return [int(name) for name in listed if os.path.exists(f"/proc/self/fd/{name}")]  # noqa: PTH110


def _stand_in(words):
    """Returns only if the server declines."""
    import contextlib
    import marshal
    import signal
    import socket

    descriptors = _open_descriptors()
    request = {
        "words": words,
        "descriptors": descriptors,
        "environment": dict(os.environ),
        "folder": os.getcwd(),  # noqa: PTH109
        "path": sys.path,
        "traits": inherited_traits(),
        "unbuffered": sys.stdout.write_through,
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(os.environ[SERVER])
        socket.send_fds(server, [marshal.dumps(request)], descriptors)
        if (answer := server.recv(32)) == b"cold":
            return
        if not answer:
            raise ConnectionError("the fork server ended")

        def pass_on(number, _):
            with contextlib.suppress(OSError):  # it has just ended
                server.send(b"%d" % number)

        for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
            if signal.getsignal(number := getattr(signal, name)) != signal.SIG_IGN:
                signal.signal(number, pass_on)
        try:
            answer = server.recv(32)
        except ConnectionResetError:  # it left a late signal unread, and its status follows
            answer = server.recv(32)
        status = int(answer or -signal.SIGKILL)
        if status < 0:
            if -status != signal.SIGKILL:
                signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        os._exit(status)


# A forked process runs this file again, in case a test has added to it.
if SERVER in os.environ and "torch" not in sys.modules:
    if sys.orig_argv[1:] and _may_start_warm(sys.orig_argv[1:]):
        try:
            _stand_in(sys.orig_argv[1:])
        except Exception as error:  # Python would print it and go on
            print(f"a warm start failed: {error!r}. Try pytest --cold", file=sys.stderr, flush=True)
            os._exit(70)
    del os.environ[SERVER]  # the children of a cold process are cold too
