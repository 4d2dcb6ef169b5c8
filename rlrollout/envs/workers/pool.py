"""Worker processes for calls that any of them can take."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from rlrollout.envs.workers.process import WorkerProcess

_PATIENCE_SECONDS = 0.25  # how long a call waits for a busy worker before another is started


class WorkerPool:
    """Starts with one worker, and grows only while calls have to wait."""

    def __init__(self, size: int, prepare: Callable[[], object], environment: Mapping[str, str] | None = None) -> None:
        """`prepare` runs first in each worker, and its time counts against no call."""
        self._prepare, self._environment = prepare, environment
        self._places = asyncio.Semaphore(size)
        self._idle: asyncio.LifoQueue[WorkerProcess] = asyncio.LifoQueue()
        self._workers: set[WorkerProcess] = set()
        self._starting = asyncio.Lock()

    async def call[Result](self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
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
        if not self._idle.empty():
            return self._idle.get_nowait()
        async with self._starting:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS if self._workers else 0):
                    return await self._idle.get()
            worker = await WorkerProcess.start(self._prepare, environment=self._environment)
            self._workers.add(worker)
            return worker
