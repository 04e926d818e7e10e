"""Ranks that are forked from a server, since a new process spends seconds on its imports.

Each is still the launcher's own child, with the command, variables and streams that it was given.
The ranks of a command that a test runs in another process start afresh, so that is tested too.
"""

import ctypes
import inspect
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest import mock

from crl_lightning.startup import importing

LIBRARIES = ["tests.support", "matplotlib.figure", "timm", "wandb"]
PR_SET_CHILD_SUBREAPER = 36  # Linux's prctl.h
SERVER = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from tests.forking import pace, serve
code = serve()
with pace():
    exec(code)
"""


@contextmanager
def forking_ranks():
    """Meanwhile the launcher's ranks are forked. This needs Linux."""
    start_afresh, stack = subprocess.Popen._execute_child, ExitStack()

    @cache
    def server(first):
        """The first rank has a server to itself, so that the ranks hash strings differently."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-P", "-c", SERVER]
            stack.enter_context(process := subprocess.Popen(command, stdin=theirs))
        stack.callback(process.kill)
        return stack.enter_context(ours)

    def start(process, command, *others):
        if not isinstance(command, list) or "_be_a_rank" not in str(command):
            return start_afresh(process, command, *others)
        given = inspect.signature(start_afresh).bind(process, command, *others).arguments
        connection = server(given["env"]["RANK"] == "0")
        request = json.dumps([command[command.index("-c") + 1 :], given["env"], os.getcwd()])
        with adopting_orphans():
            socket.send_fds(connection, [request.encode()], [given["p2cread"], 1, 2])
            process.pid, process._child_created = int(connection.recv(32)), True
            connection.recv(32)  # the rank's first parent has now ended
        process._close_pipe_fds(given["p2cread"], given["p2cwrite"], -1, -1, -1, -1)
        return None

    with stack, mock.patch.object(subprocess.Popen, "_execute_child", start):
        yield


@contextmanager
def adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def serve():
    """Forks a rank for each request on the standard input. Only a rank returns, with its code."""
    with importing(for_good=True):
        for name in LIBRARIES:
            import_module(name)
    with socket.socket(fileno=os.dup(0)) as connection, suppress(ConnectionError):
        while (message := socket.recv_fds(connection, 2**20, 3))[0]:
            request, streams, *_ = message
            if not (parent := os.fork()):
                if rank := os.fork():
                    connection.send(str(rank).encode())
                    os._exit(0)
                return become_rank(*json.loads(request), streams)
            os.waitpid(parent, 0)
            connection.send(b"adopted")
            for stream in streams:
                os.close(stream)
    os._exit(0)


def become_rank(command, variables, folder, streams):
    import numpy as np
    import torch
    from pytorch_lightning.utilities import rank_zero_only

    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    code, *sys.argv[1:] = command
    # A new process would do the rest as it starts and imports.
    sys.path[:] = [os.path.abspath(each) for each in variables["PYTHONPATH"].split(os.pathsep)]
    rank_zero_only.rank = int(variables["RANK"])
    torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    torch.default_generator.seed()
    np.random.seed()
    return code


def pace():
    """A rank is brisk if the test that launched it is."""
    return import_module("tests.support").briskly() if "BRISKLY" in os.environ else nullcontext()
