"""The program inside a worker process: it runs the calls that arrive on standard input, on its main thread."""

import os
import pickle
import signal
import struct
import sys
import threading
import time
from typing import Any

from rlrollout.errors import RlrolloutError, RunError, describe

LENGTH = struct.Struct("!Q")


def frame(message: Any) -> bytes:
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    # The user's code gets neither end of the channel: it reads nothing, and its prints go to standard error.
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    threading.Thread(target=_end_with_parent, args=(int(sys.argv[1]),), daemon=True).start()
    while header := calls.read(LENGTH.size):
        try:
            function, arguments = pickle.loads(calls.read(*LENGTH.unpack(header)))
            answer = frame(function(*arguments))
        except RlrolloutError as error:
            answer = frame(error)
        except Exception as error:
            answer = frame(RunError(describe(error)))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    main()
