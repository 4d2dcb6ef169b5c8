"""What samplers on outside engines have in common."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

import numpy as np

from rlrollout.errors import RunError
from rlrollout.types import Completion, Request


class RemoteSampler(ABC):
    step_began: float | None = None  # its calls have deadlines of their own
    longest: int | None = None
    gives_up = True  # after a lasting failure

    def __init__(self) -> None:
        self.version = self._in_flight = 0
        self._failure: RunError | None = None
        self._busy_before = self._busy_since = 0.0

    @property
    def busy_seconds(self) -> float:
        return self._busy_before + (time.monotonic() - self._busy_since if self._in_flight else 0.0)

    @abstractmethod
    async def complete(self, request: Request) -> Completion: ...

    @abstractmethod
    async def swap(self, weights: Any, version: int) -> None: ...

    async def generate(self, request: Request) -> Completion:
        serving = request.serving
        self._busy_before, self._busy_since = self.busy_seconds, time.monotonic()
        self._in_flight += 1
        try:
            reply: Completion = await self._unless_failed(self.complete(request))
        finally:
            self._busy_before, self._busy_since = self.busy_seconds, time.monotonic()
            self._in_flight -= 1
        if not (reply.ids and len(reply.ids) == len(reply.logprobs) and all(map(math.isfinite, reply.logprobs))):
            raise RunError("The engine's reply is empty, or lacks a finite log-prob for each of its tokens.")
        if serving:
            reply.policy_logprobs = reply.logprobs
            if serving.listener:
                serving.listener(reply)
        return reply

    async def load_weights(self, weights: Any, version: int) -> None:
        await self._unless_failed(self.swap(weights, version))
        self.version = version

    def end(self, conversation: Hashable) -> None:
        return None

    async def forget_prefixes(self) -> None:
        return None

    async def _unless_failed(self, work: Any) -> Any:
        """After a lasting failure, the run's last eval must not wait for the engine all over again."""
        if self._failure:
            work.close()
            raise self._failure
        try:
            return await work
        except RunError as error:
            if self.gives_up:
                self._failure = self._failure or error
            raise


def seed_of(request: Request) -> int:
    return int(np.random.SeedSequence(request.seed).generate_state(1)[0]) >> 1
