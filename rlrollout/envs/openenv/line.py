"""The server's end of a WebSocket, for a process whose main thread also runs a user's code.

The main thread reads the socket. During a slow step, another thread answers pings and watches the time.
"""

import faulthandler
import select
import socket
import threading
import time
from collections import deque
from contextlib import suppress

from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import Protocol, Side, State

from rlrollout.envs.openenv.connection import MAX_FRAME_BYTES, encode
from rlrollout.envs.openenv.session import error_frame
from rlrollout.envs.workers.main import end_process
from rlrollout.types import Json

_MOST_GLANCES, _GLANCES_OF_ALL_SESSIONS = 25, 1000  # in a second
_STANDARD_ERROR = 2  # a user's code may replace `sys.stderr`
_MOST_WAITING = 16  # messages that a client may send ahead


class Line:
    def __init__(self, peer: socket.socket, step_seconds: float, sessions: int) -> None:
        self._peer, self._step_seconds = peer, step_seconds
        self._protocol = Protocol(Side.SERVER, state=State.OPEN, max_size=MAX_FRAME_BYTES)
        self._fragments: list[bytes | bytearray | memoryview] = []
        self._messages: deque[bytes] = deque()
        self._turn, self._awake = threading.Lock(), threading.Event()
        self._glances_a_second = max(1, min(_MOST_GLANCES, _GLANCES_OF_ALL_SESSIONS // sessions))
        self.busy_since: float | None = None
        self.asking = False  # the server's process has its own timeouts
        peer.setblocking(True)
        threading.Thread(target=self._watch, daemon=True).start()

    def receive(self) -> bytes | None:
        while not self._messages:
            if not self._read():
                return None
        self.busy_since = time.monotonic()
        if not self._awake.is_set():
            self._awake.set()
        return self._messages.popleft()

    def send(self, frame: Json | None) -> None:
        """None hangs up."""
        with self._turn:
            self.busy_since = None
            self._write(frame)

    def _write(self, frame: Json | None) -> None:
        if frame:
            self._protocol.send_text(encode(frame))
        else:
            self._protocol.send_close(1000)
        self._flush()

    def _read(self) -> bool:
        data = self._peer.recv(1 << 16)
        if not data:
            return False
        self._protocol.receive_data(data)
        for frame in self._protocol.events_received():
            if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                self._fragments.append(frame.data)
                if frame.fin:
                    self._messages.append(b"".join(self._fragments))
                    self._fragments.clear()
        self._flush()
        return self._protocol.state is State.OPEN

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self._peer.sendall(data)

    def _watch(self) -> None:
        arrivals = select.poll()
        arrivals.register(self._peer, select.POLLIN)
        with suppress(OSError):
            while all(self._glance(arrivals) for _ in range(self._await_work())):
                pass
        end_process()

    def _await_work(self) -> int:
        """Returns within a second, with the number of glances to take in the next."""
        # Code that never lets go of the interpreter stops this thread too, and then this timer ends the process.
        # Setting it starts a thread, which is too slow for each step.
        faulthandler.dump_traceback_later(self._step_seconds + 3, file=_STANDARD_ERROR, exit=True)
        self._awake.clear()
        return self._glances_a_second if self.busy_since is not None or self._awake.wait(1) else 0

    def _glance(self, arrivals: "select.poll") -> bool:
        time.sleep(1 / self._glances_a_second)
        with self._turn:
            return self.busy_since is None or self._stand_in(arrivals)

    def _stand_in(self, arrivals: "select.poll") -> bool:
        """Whether the session can go on."""
        assert self.busy_since
        if not self.asking and time.monotonic() - self.busy_since > self._step_seconds:
            message = f"The environment took more than env.step_timeout, {self._step_seconds:g} s"
            self._write(error_frame("SESSION_ERROR", message))
            self._write(None)
            return False
        return len(self._messages) > _MOST_WAITING or not arrivals.poll(0) or self._read()
