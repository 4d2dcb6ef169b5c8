"""The program inside a worker process: it runs the calls that arrive on its socket, on its main thread."""

import gc
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
import warnings
from contextlib import suppress
from typing import Any, NoReturn

from rlrollout.errors import RlrolloutError, RunError, describe

LENGTH = struct.Struct("!Q")

_forks: set[int] = set()
inherited: list[int] = []  # further descriptors that were handed over with a fork


def frame(message: Any) -> bytes:
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body


def fork(handover: int) -> int:
    """Starts a copy of this process, to serve the socket that waits on `handover`. Returns its id."""
    _forks.difference_update([pid for pid in _forks if os.waitpid(pid, os.WNOHANG)[0]])
    with socket.socket(fileno=os.dup(handover)) as source:
        channel, *others = socket.recv_fds(source, 1, 2)[1]
    parent = os.getpid()
    gc.freeze()  # or a collection in each copy would write to, and so copy, all the shared pages
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about the thread that only sleeps
        pid = os.fork()
    if pid == 0:
        os.setsid()
        _forks.clear()
        inherited.extend(others)
        serve(channel, parent)
    for descriptor in (channel, *others):
        os.close(descriptor)
    _forks.add(pid)
    return pid


def serve(channel: int, parent: int) -> NoReturn:
    try:
        os.set_inheritable(channel, False)
        threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()
        connection = socket.socket(fileno=channel)
        calls = connection.makefile("rb")
        while header := calls.read(LENGTH.size):
            connection.sendall(_answer(calls.read(*LENGTH.unpack(header))))
    finally:
        end_process()


def _answer(call: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(call)
        return frame(function(*arguments))
    except RlrolloutError as error:
        return frame(error)
    except Exception as error:
        return frame(RunError(describe(error)))


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    end_process()


def end_process() -> NoReturn:
    for group in (*_forks, 0):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    os._exit(0)


def main() -> None:
    serve(int(sys.argv[1]), int(sys.argv[2]))
