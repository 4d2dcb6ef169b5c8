"""The rollout workers of a run: one in this process, or many that Ray places. Both are driven alike."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Protocol

from rlrollout.types import Json


class Worker(Protocol):
    @property
    def version(self) -> int: ...

    @property
    def busy_seconds(self) -> float:
        """Spent on sampling, in all."""

    @property
    def stuck_seconds(self) -> float:
        """Since the sampling that is under way last made progress."""

    async def load_weights(self, weights: Any, version: int) -> None: ...


class Member[W](Protocol):
    """A replacement is another member with the same number."""

    number: int
    lost: str | None  # why

    async def call[**P, R](
        self, method: Callable[Concatenate[W, P], Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Raises `WorkerLost`, and is never tried again."""


class Crew[W](Protocol):
    @property
    def version(self) -> int: ...

    @property
    def busy_seconds(self) -> float: ...

    async def healthy(self) -> list[Member[W]]:
        """At least one, by number. Raises `RunError` if none is coming."""

    async def least_busy(self) -> Member[W]: ...

    async def publish(self, weights: Any, version: int) -> None: ...

    def status(self) -> list[Json]: ...


class LocalCrew[W: Worker]:
    """Its own only member."""

    number = 0
    lost: str | None = None

    def __init__(self, worker: W) -> None:
        self.worker = worker

    @property
    def version(self) -> int:
        return self.worker.version

    @property
    def busy_seconds(self) -> float:
        return self.worker.busy_seconds

    async def call[**P, R](
        self, method: Callable[Concatenate[W, P], Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        return await method(self.worker, *args, **kwargs)

    async def healthy(self) -> list[Member[W]]:
        return [self]

    async def least_busy(self) -> Member[W]:
        return self

    async def publish(self, weights: Any, version: int) -> None:
        await self.worker.load_weights(weights, version)

    def status(self) -> list[Json]:
        return []


def seconds_since(moment: float | None) -> float:
    return 0.0 if moment is None else time.monotonic() - moment
