"""A slot whose environment lives in a forked process."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from rlrollout.envs.slots import Slot
from rlrollout.envs.workers.process import WorkerForker, WorkerProcess
from rlrollout.errors import EpisodeError, RlrolloutError


class ProcessSlot(Slot):
    def __init__(self, forker: WorkerForker, seconds: float) -> None:
        self._forker, self._seconds = forker, seconds
        self.worker: WorkerProcess | None = None

    @abstractmethod
    async def build(self) -> None:
        """Readies a new `worker`."""

    async def ensure_started(self) -> None:
        if self.worker and self.worker.alive:
            return
        self.worker = await self._forker.fork()
        try:
            await self.build()
        except BaseException:
            await self.worker.close()
            raise

    async def call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """After any fault the process is ended, so that no later episode meets what was left half done."""
        assert self.worker
        try:
            async with asyncio.timeout(self._seconds):
                return await self.worker.call(function, *arguments)
        except TimeoutError:
            raise EpisodeError(
                f"The environment's {function.__name__} took more than env.step_timeout, {self._seconds:g} s"
            ) from None
        except RlrolloutError as error:
            await self.worker.close()
            raise EpisodeError(f"The environment failed: {error}") from None

    async def close(self) -> None:
        if self.worker:
            await self.worker.close()
