"""One actor as the run sees it: started, watched, and given up for lost. No call is ever tried twice."""

import asyncio
import logging
import os
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, cast

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from rlrollout.errors import RunError, WorkerLost, describe
from rlrollout.orchestrator.cluster.connection import Cluster
from rlrollout.orchestrator.cluster.host import Answer, Host
from rlrollout.orchestrator.cluster.shipping import CHUNK_BYTES, Parcel
from rlrollout.types import Json

logger = logging.getLogger(__name__)

LOADING_TIMEOUTS = 10  # how many times ray.timeout an actor may take to load

_PULSE_SECONDS = 1.0
_LEAVING_SECONDS = 5.0
_HostActor: Any = ray.remote(Host)


class Actor[Held]:
    def __init__(self, cluster: Cluster, role: str, number: int, needs: Json) -> None:
        self.number, self.name, self.state = number, f"{role} {number}", "unplaced"
        self.lost: str | None = None
        self.host: str | None = None
        self.pid: int | None = None
        self.in_flight = self.calls = 0
        self.busy_seconds = 0.0
        self._config, self._timeout, self._has_gpu = cluster.config, cluster.config.ray.timeout, bool(needs["GPU"])
        self._ended = asyncio.Future[None]()
        self._watching: asyncio.Task[None] | None = None
        self._handle = _HostActor.options(
            num_cpus=needs["CPU"],
            num_gpus=needs["GPU"],
            resources={name: amount for name, amount in needs.items() if name not in ("CPU", "GPU")},
            max_concurrency=1_000_000,  # or a pulse could wait behind episodes
            scheduling_strategy="SPREAD" if role == "worker" else "DEFAULT",
        ).remote(f"{cluster.token}-{role}-{number}")

    async def placed(self) -> None:
        """Waits for as long as the cluster has no room."""
        self.host, self.pid = await self._run(Host.locate, True)
        self.state = "loading"

    async def load(self, parcel: Parcel, opener: Callable[..., Awaitable[Held]]) -> Path:
        """Returns the folder that the parcel is under. Imports can block the actor, so it is watched only after."""
        config = self._config if self._has_gpu else self._config.replace("model", device="cpu")
        names = [getattr(config.env, "token_variable", None), "TRANSFORMERS_VERBOSITY"]
        variables = {name: os.environ[name] for name in names if name and name in os.environ}
        for path, source in parcel.files.items():
            await self._send(path, source)
        try:
            async with asyncio.timeout(LOADING_TIMEOUTS * self._timeout):
                root: Path = await self._run(_open, True, pickle.dumps(opener), config, variables)
        except TimeoutError:
            raise self.give_up(f"it took {LOADING_TIMEOUTS} times ray.timeout to load") from None
        self._watching = asyncio.create_task(self._watch())
        return root

    async def call[**P, R](
        self, method: Callable[Concatenate[Held, P], Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        self.in_flight += 1
        try:
            return cast(R, await self._run(method, False, *args))
        finally:
            self.in_flight -= 1
            self.calls += not self.lost

    async def until_lost(self) -> None:
        await asyncio.wait([self._ended])

    def give_up(self, reason: str) -> WorkerLost:
        if not self.lost:
            self.lost, self.state = f"Ray's {self.name} was lost: {reason}", "lost"
            self._ended.set_result(None)
            ray.kill(self._handle)
        return WorkerLost(self.lost)

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        if self.state not in ("unplaced", "lost"):
            with suppress(RunError, TimeoutError):
                await asyncio.wait_for(self._run(Host.leave, True), _LEAVING_SECONDS)
        self.give_up("the run ended")

    async def _send(self, path: Path, source: Path) -> None:
        with await asyncio.to_thread(source.open, "rb") as file:
            while True:
                chunk = await asyncio.to_thread(file.read, CHUNK_BYTES)
                try:
                    async with asyncio.timeout(self._timeout):
                        await self._run(Host.receive, True, path, np.frombuffer(chunk, np.uint8))
                except TimeoutError:
                    raise self.give_up("it did not take its files within ray.timeout") from None
                if len(chunk) < CHUNK_BYTES:
                    return

    async def _watch(self) -> None:
        with suppress(WorkerLost):
            while True:
                try:
                    await asyncio.wait_for(self._run(Host.locate, True), self._timeout)
                except TimeoutError:
                    self.give_up(f"it did not answer for ray.timeout={self._timeout:g} s")
                await asyncio.sleep(_PULSE_SECONDS)

    async def _run(self, method: Callable[..., Awaitable[Any]], own: bool, *arguments: Any) -> Any:
        if self.lost:
            raise WorkerLost(self.lost)
        reference = self._handle.run.remote(method, own, *arguments)
        answering = asyncio.wrap_future(reference.future())
        answering.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio reports it
        try:
            await asyncio.wait([answering, self._ended], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            if not own:
                ray.cancel(reference)
            raise
        if not answering.done():
            raise WorkerLost(self.lost)
        try:
            answer: Answer = answering.result()
        except RayTaskError as error:
            raise RunError(f"Ray's {self.name} failed. {describe(error.cause)}") from None
        except RayError as error:
            raise self.give_up(_cause(error)) from None
        self.busy_seconds = max(self.busy_seconds, answer.busy_seconds)
        for level, message in answer.log:
            logger.log(level, f"{self.name}: {message}")
        if answer.stuck_seconds > self._timeout:
            self.give_up(f"its sampling made no progress for ray.timeout={self._timeout:g} s")
        if answer.error:
            raise answer.error
        return answer.value


async def _open(host: Host, opener: bytes, *arguments: Any) -> Path:
    """Unpickling the opener imports torch, which must not hold up the event loop."""
    return await host.open(await asyncio.to_thread(pickle.loads, opener), *arguments)


def _cause(error: RayError) -> str:
    if getattr(error, "actor_init_failed", False):
        return f"it could not start; is this release of rlrollout on every node? {str(error).strip().splitlines()[-1]}"
    return f"its process or node died ({type(error).__name__})"
