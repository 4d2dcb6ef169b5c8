"""Rollout workers as Ray actors. A lost one is replaced, and has the current weights before it samples."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

import ray

from rlrollout.envs.slots import all_or_none
from rlrollout.errors import RlrolloutError, RunError, WorkerLost
from rlrollout.orchestrator.cluster.actor import Actor
from rlrollout.orchestrator.cluster.connection import Cluster
from rlrollout.orchestrator.crew import Member, Worker
from rlrollout.types import Json

logger = logging.getLogger(__name__)

_MOST_FRUITLESS_REPLACEMENTS = 3  # of one worker, in a row
_POLL_SECONDS = 0.05


class RayCrew[W: Worker]:
    def __init__(self, cluster: Cluster, opener: Callable[..., Awaitable[W]]) -> None:
        self._cluster, self._opener, self._timeout = cluster, opener, cluster.config.ray.timeout
        self._actors = [self._new_actor(number) for number in range(cluster.config.ray.worker_count)]
        self._keepers: list[asyncio.Task[None]] = []
        self._replacements: Counter[int] = Counter()
        self._weights: Any = None  # a reference
        self._last_loss, self._last_hope, self._seconds_of_the_lost = "", time.monotonic(), 0.0
        self.version = 0

    @classmethod
    async def start(cls, cluster: Cluster, opener: Callable[..., Awaitable[W]], stack: AsyncExitStack) -> Self:
        crew = cls(cluster, opener)
        stack.push_async_callback(crew._close)
        try:
            await asyncio.wait_for(all_or_none(actor.placed() for actor in crew._actors), crew._timeout)
        except TimeoutError:
            raise cluster.no_room("worker", len(crew._actors), cluster.worker_needs) from None
        await all_or_none(actor.load(cluster.worker_inputs, opener) for actor in crew._actors)
        for actor in crew._actors:
            actor.state = "healthy"
            crew._keepers.append(asyncio.create_task(crew._keep(actor.number)))
        return crew

    @property
    def busy_seconds(self) -> float:
        """Of the average worker."""
        return (self._seconds_of_the_lost + sum(actor.busy_seconds for actor in self._actors)) / len(self._actors)

    async def healthy(self) -> list[Member[W]]:
        return [*await self._healthy()]

    async def least_busy(self) -> Member[W]:
        return min(await self._healthy(), key=lambda actor: (actor.in_flight, actor.calls))

    async def publish(self, weights: Any, version: int) -> None:
        async def send(actor: Actor[W]) -> None:
            with suppress(WorkerLost):
                await self._give_weights(actor)

        self._weights, self.version = await asyncio.to_thread(ray.put, weights), version
        await all_or_none(send(actor) for actor in self._actors if actor.state == "healthy")

    def status(self) -> list[Json]:
        return [
            {
                "worker": actor.number,
                "state": actor.state,
                "host": actor.host,
                "pid": actor.pid,
                "in_flight": actor.in_flight,
                "busy_seconds": actor.busy_seconds,
                "replacements": self._replacements[actor.number],
            }
            for actor in self._actors
        ]

    def _new_actor(self, number: int) -> Actor[W]:
        return Actor(self._cluster, "worker", number, self._cluster.worker_needs)

    async def _healthy(self) -> list[Actor[W]]:
        while not (healthy := [actor for actor in self._actors if actor.state == "healthy"]):
            if any(actor.state == "loading" for actor in self._actors):  # which has a deadline of its own
                self._last_hope = time.monotonic()
            if all(keeper.done() for keeper in self._keepers):
                raise RunError(f"No worker is left, and replacements failed at once. {self._last_loss}.")
            if time.monotonic() - self._last_hope > self._timeout and self._last_loss:
                raise RunError(
                    f"No worker is left, and Ray placed none within ray.timeout={self._timeout:g} s. {self._last_loss}."
                )
            await asyncio.sleep(_POLL_SECONDS)
        self._last_hope = time.monotonic()
        return healthy

    async def _give_weights(self, actor: Actor[W]) -> None:
        await actor.call(_load_weights, self._weights, self.version)
        actor.calls -= 1  # it shows nothing about whether the worker can sample

    async def _keep(self, number: int) -> None:
        actor, fruitless = self._actors[number], 0
        while True:
            await actor.until_lost()
            self._last_loss, self._last_hope = str(actor.lost), time.monotonic()
            fruitless = 0 if actor.calls else fruitless + 1
            if fruitless > _MOST_FRUITLESS_REPLACEMENTS:
                logger.warning(f"{actor.lost}. It is not replaced again.")
                return
            logger.warning(f"{actor.lost}. Its episodes count as failed, and it is being replaced.")
            self._seconds_of_the_lost += actor.busy_seconds
            self._replacements[number] += 1
            actor = self._actors[number] = self._new_actor(number)
            try:
                await actor.placed()
                await actor.load(self._cluster.worker_inputs, self._opener)
                given = None
                while given is not self._weights:
                    given = self._weights
                    await self._give_weights(actor)
                actor.state = "lost" if actor.lost else "healthy"
            except (RlrolloutError, OSError) as error:
                actor.give_up(str(error).removesuffix("."))

    async def _close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await asyncio.gather(*(actor.close() for actor in self._actors))


async def _load_weights(worker: Worker, weights: Any, version: int) -> None:
    await worker.load_weights(weights, version)
