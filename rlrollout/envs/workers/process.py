"""Processes that run users' code, where it can use signals, and can be ended if it hangs."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any, Self, cast

from rlrollout.envs.workers.main import LENGTH, fork, frame
from rlrollout.errors import RlrolloutError, RunError

logger = logging.getLogger(__name__)


_PROGRAM = "from rlrollout.envs.workers.main import main; main()"


class WorkerProcess(asyncio.Protocol):
    def __init__(self, pid: int, process: asyncio.subprocess.Process | None = None) -> None:
        self.alive = True
        self.pid, self._process = pid, process
        self._output = asyncio.create_task(_relay_output(process)) if process else None
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._answer: asyncio.Future[bytes | None] | None = None

    @classmethod
    async def start(
        cls, prepare: Callable[[], object], *, keep: tuple[int, ...] = (), environment: Mapping[str, str] | None = None
    ) -> Self:
        """Returns once `prepare` has run in the new process, which inherits the descriptors in `keep`."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-c", _PROGRAM, str(theirs.fileno()), str(os.getpid())),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=(theirs.fileno(), *keep),
                env=environment,
                start_new_session=True,  # keeps Ctrl-C from it, and lets us end whatever it starts
            )
        worker = await cls(process.pid, process).attach(ours)
        try:
            await worker.call(prepare)
        except BaseException:
            await worker.close()
            raise
        return worker

    async def attach(self, channel: socket.socket) -> Self:
        self._transport, _ = await self._loop.create_unix_connection(lambda: self, sock=channel)
        return self

    async def call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Cancelling the call ends the process, since nothing else stops the work."""
        pickled = None
        if self.alive:
            self._transport.write(frame((function, arguments)))
            self._answer = self._loop.create_future()
            try:
                pickled = await self._answer
            except asyncio.CancelledError:
                await self.close()
                raise
        if pickled is None:
            await self.close()
            raise RunError("its process ended" + (f" with code {self._process.returncode}" if self._process else ""))
        if isinstance(answer := pickle.loads(pickled), RlrolloutError):
            raise answer
        return cast(Result, answer)

    async def close(self) -> None:
        self.kill()
        self._transport.close()
        if self._process and self._output:
            await asyncio.wait([asyncio.create_task(self._process.wait()), self._output], timeout=2)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        if len(received) >= LENGTH.size and len(received) == LENGTH.size + LENGTH.unpack_from(received)[0]:
            self._deliver(bytes(received[LENGTH.size :]))
            received.clear()

    def connection_lost(self, exc: Exception | None) -> None:
        self.kill()
        self._deliver(None)

    def _deliver(self, answer: bytes | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(answer)

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)


async def _relay_output(process: asyncio.subprocess.Process) -> None:
    assert process.stdout
    while printed := await process.stdout.read(1 << 16):
        if text := printed.decode(errors="replace").rstrip():
            logger.info(text)


class WorkerForker:
    """Prepares one process, and forks workers from it: each starts at once, and shares the memory of its imports."""

    def __init__(self, prepare: Callable[[], object], environment: Mapping[str, str] | None = None) -> None:
        self._prepare, self._environment = prepare, environment
        self._template: WorkerProcess | None = None
        self._turn = asyncio.Lock()
        self._handover: tuple[socket.socket, socket.socket] | None = None

    async def fork(self, descriptor: int | None = None) -> WorkerProcess:
        # In a task of its own, because a cancelled call would end the template, and every worker with it.
        forking = asyncio.ensure_future(self._fork([] if descriptor is None else [os.dup(descriptor)]))
        try:
            await asyncio.wait([forking])
        except asyncio.CancelledError:
            forking.add_done_callback(_kill_unclaimed)
            raise
        return forking.result()

    async def preload(self, module: str) -> None:
        """Imports it now, rather than in each worker."""
        async with self._turn:
            await (await self._living_template()).call(_import, module)

    async def close(self) -> None:
        if self._template:
            await self._template.close()
        for end in self._handover or ():
            end.close()

    async def _fork(self, descriptors: list[int]) -> WorkerProcess:
        async with self._turn:
            template = await self._living_template()
            assert self._handover
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._handover[0], [b"."], [theirs.fileno(), *descriptors])
            for descriptor in descriptors:
                os.close(descriptor)
            pid = await template.call(fork, self._handover[1].fileno())
        return await WorkerProcess(pid).attach(ours)

    async def _living_template(self) -> WorkerProcess:
        if not (self._template and self._template.alive):
            await self.close()
            self._handover = socket.socketpair()
            keep = (self._handover[1].fileno(),)
            self._template = await WorkerProcess.start(self._prepare, keep=keep, environment=self._environment)
        return self._template


def _kill_unclaimed(forking: asyncio.Future[WorkerProcess]) -> None:
    if not forking.cancelled() and not forking.exception():
        forking.result().kill()


def _import(module: str) -> None:
    import_module(module)
