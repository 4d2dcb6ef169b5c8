"""Processes that run users' code, where it can use signals, and can be ended if it hangs."""

import asyncio
import logging
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar, cast

from rlrollout.envs.worker_main import LENGTH, frame
from rlrollout.errors import RlrolloutError, RunError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_PATIENCE_SECONDS = 0.25  # how long a call waits for a busy worker before another is started


class WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._output = asyncio.create_task(self._relay_output())
        self.alive = True

    @classmethod
    async def start(cls) -> Self:
        pipe = asyncio.subprocess.PIPE
        command = [sys.executable, "-P", "-u", "-m", "rlrollout.envs.worker_main", str(os.getpid())]
        # Its own session keeps Ctrl-C from it, and lets us end whatever it starts.
        return cls(
            await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
        )

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Cancelling the call ends the process, since nothing else stops the work."""
        calls, answers = self._process.stdin, self._process.stdout
        assert calls and answers
        calls.write(frame((function, arguments)))
        try:
            answer = pickle.loads(await answers.readexactly(*LENGTH.unpack(await answers.readexactly(LENGTH.size))))
        except asyncio.IncompleteReadError:
            await self.close()
            raise RunError(f"its process ended with code {self._process.returncode}") from None
        except asyncio.CancelledError:
            await self.close()
            raise
        if isinstance(answer, RlrolloutError):
            raise answer
        return cast(Result, answer)

    async def close(self) -> None:
        if self.alive:
            self.alive = False
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        await asyncio.wait([asyncio.create_task(self._process.wait()), self._output], timeout=2)

    async def _relay_output(self) -> None:
        assert self._process.stderr
        while printed := await self._process.stderr.read(1 << 16):
            if text := printed.decode(errors="replace").rstrip():
                logger.info(text)


class WorkerPool:
    """Starts with one worker, and grows only while calls have to wait."""

    def __init__(self, size: int, prepare: Callable[[], object]) -> None:
        """`prepare` runs first in each worker, and its time counts against no call."""
        self._prepare = prepare
        self._places = asyncio.Semaphore(size)
        self._idle: asyncio.LifoQueue[WorkerProcess] = asyncio.LifoQueue()
        self._workers: set[WorkerProcess] = set()
        self._starting = asyncio.Lock()

    async def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        async with self._places:
            worker = await self._take()
            try:
                async with asyncio.timeout(seconds):
                    return await worker.call(function, *arguments)
            finally:
                if worker.alive:
                    self._idle.put_nowait(worker)
                else:
                    self._workers.discard(worker)

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self._workers))

    async def _take(self) -> WorkerProcess:
        async with self._starting:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS if self._workers else 0):
                    return await self._idle.get()
            worker = await WorkerProcess.start()
            try:
                await worker.call(self._prepare)
            except BaseException:
                await worker.close()
                raise
            self._workers.add(worker)
            return worker
