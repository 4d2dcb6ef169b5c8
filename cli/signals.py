"""Ctrl-C and SIGTERM."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .terminal import console


@contextmanager
def stopping_on_signal(stop: Callable[[], bool]) -> Iterator[list[int]]:
    """Yields the exit codes of the signals so far.

    `stop` begins a clean stop, or returns False if there is nothing to save. Then, and at a second Ctrl-C, the process
    ends at once: a download or a forward pass cannot be interrupted, and every file on disk is whole at any moment.
    """
    codes: list[int] = []
    times: list[float] = []

    def handle(number: int, _: object) -> None:
        codes.append(128 + number)
        times.append(time.monotonic())
        # Wrappers such as `timeout` deliver one Ctrl-C twice.
        insisting = number == signal.SIGINT and times[-1] - times[0] > 1
        if insisting or not stop():
            os.write(2, b"\x1b[?25h\n" if console.is_terminal else b"")  # the live view hides the cursor
            os._exit(codes[0])

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield codes
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
