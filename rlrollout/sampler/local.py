"""The engine as a `Policy`: requests come from the event loop, and decode steps run on another thread."""

import asyncio
import time
from collections.abc import Hashable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

from rlrollout.errors import RunError, describe
from rlrollout.model.portable import from_arrays
from rlrollout.sampler.engine import Engine
from rlrollout.sampler.scheduler import Sequence
from rlrollout.types import Completion, Request


class LocalSampler:
    def __init__(self, engine: Engine, thread: Executor) -> None:
        """`thread` runs one job at a time, so a weight swap always falls between two decode steps."""
        self.engine, self._thread = engine, thread
        self._arrivals: list[Sequence] = []
        self._ended: list[Hashable] = []
        self._futures: dict[Sequence, asyncio.Future[Completion]] = {}
        self._decoding: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        self.busy_seconds = 0.0
        self.step_began: float | None = None  # of the decode step that is under way

    @property
    def version(self) -> int:
        return self.engine.version

    @property
    def longest(self) -> int:
        return self.engine.scheduler.cache.capacity

    async def generate(self, request: Request) -> Completion:
        if self._failure:
            raise self._failure
        sequence = Sequence(request)
        self._arrivals.append(sequence)
        future = self._futures[sequence] = asyncio.Future[Completion]()
        if self._decoding is None or self._decoding.done():
            self._decoding = asyncio.create_task(self._decode())
        try:
            return await future
        finally:
            sequence.cancelled = True
            del self._futures[sequence]

    def end(self, conversation: Hashable) -> None:
        self._ended.append(conversation)

    async def load_weights(self, weights: Mapping[str, Any], version: int) -> None:
        """Copies `weights`; the caller may change them again once this returns."""
        await asyncio.wrap_future(self._thread.submit(self.engine.load_weights, from_arrays(weights), version))

    async def forget_prefixes(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self.engine.scheduler.cache.retire))

    async def close(self) -> None:
        for future in self._futures.values():
            future.cancel()
        if self._decoding:
            with suppress(asyncio.CancelledError):
                await self._decoding

    async def _decode(self) -> None:
        try:
            while self._futures:
                arrivals, ended, self._arrivals, self._ended = self._arrivals, self._ended, [], []
                self._answer(set(await asyncio.wrap_future(self._thread.submit(self._step, arrivals, ended))))
                await asyncio.sleep(0)  # lets those who were answered leave, or ask again in time for the next step
        except Exception as error:
            self._failure = error if isinstance(error, RunError) else RunError(f"The sampler failed. {describe(error)}")
            for future in self._futures.values():
                if not future.done():
                    future.set_exception(self._failure)

    def _answer(self, finished: set[Sequence]) -> None:
        for sequence, future in self._futures.items():
            if future.done():
                continue
            serving = sequence.request.serving
            try:
                if (serving and serving.listener and serving.listener(sequence.completion)) or sequence in finished:
                    future.set_result(sequence.completion)
            except Exception as error:
                future.set_exception(error)

    def _step(self, arrivals: list[Sequence], ended: list[Hashable]) -> list[Sequence]:
        for conversation in ended:
            self.engine.scheduler.cache.end(conversation)
        self.engine.scheduler.waiting.extend(arrivals)
        began = self.step_began = time.monotonic()
        ended_now = self.engine.step()
        self.step_began, self.busy_seconds = None, self.busy_seconds + time.monotonic() - began
        return ended_now
