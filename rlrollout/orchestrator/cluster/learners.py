"""Learners as Ray actors, joined by `torch.distributed`. They cannot go on without one of them."""

import asyncio
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, Concatenate, Self

import numpy as np
import ray
from torch import distributed
from torch._C._distributed_c10d import TCPStore

from rlrollout.addresses import is_loopback
from rlrollout.config.schema import Config
from rlrollout.envs.slots import all_or_none
from rlrollout.learner.learner import Learner
from rlrollout.learner.team import Team
from rlrollout.model.device import choose_device
from rlrollout.model.portable import to_arrays
from rlrollout.orchestrator.cluster.actor import LOADING_TIMEOUTS, Actor
from rlrollout.orchestrator.cluster.connection import Cluster
from rlrollout.orchestrator.cluster.shipping import CHUNK_BYTES, Parcel, under
from rlrollout.orchestrator.placement import LocalLearner, OurLearners, checkpoints_to_restore, place_learner
from rlrollout.store.checkpoints import Checkpoint


class _Seat:
    """One learner, inside its actor."""

    def __init__(self, config: Config, stack: AsyncExitStack) -> None:
        self._config, self._stack, self._leads = config, stack, False
        self._outbox = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlrollout-checkpoint-")))
        self._local: LocalLearner
        self._store: TCPStore

    @classmethod
    async def open(cls, config: Config, stack: AsyncExitStack) -> Self:
        return cls(config, stack)

    async def listen(self) -> tuple[str, int]:
        """On this node's address alone: by itself the store would listen on all."""
        host = ray.util.get_node_ip_address()
        server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = server.getsockname()[1]
        self._store = TCPStore(host, port, is_master=True, master_listen_fd=server.detach())
        return host, port

    async def join(self, host: str, port: int, team: Team, checkpoint: Checkpoint | None, model_name: str) -> float:
        def meet() -> None:
            if is_loopback(host):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            store = self._store if self._leads else TCPStore(host, port, timeout=limit)
            backend = "nccl" if choose_device(self._config.model).type == "cuda" else "gloo"
            distributed.init_process_group(backend, store=store, rank=team.rank, world_size=team.size, timeout=limit)

        self._leads, limit = team.rank == 0, timedelta(seconds=LOADING_TIMEOUTS * self._config.ray.timeout)
        if team.size > 1:
            await asyncio.to_thread(meet)
        self._local = await place_learner(self._config, checkpoint, self._stack, team)
        if self._config.model.lora:  # a saved adapter names its base as the run knows it, not this node's copy
            self._local.learner.network.module.peft_config["default"].base_model_name_or_path = model_name
        return self._local.rate

    async def call(self, method: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
        return await self._local.call(method, *arguments), self._local.version

    async def weights(self) -> dict[str, Any]:
        weights = await self._local.call(Learner.weights)
        return await asyncio.to_thread(to_arrays, weights) if self._leads else {}

    async def save(self) -> dict[str, int]:
        """Returns each file's size."""
        await asyncio.to_thread(shutil.rmtree, self._outbox)
        self._outbox.mkdir(0o700)
        await self._local.call(Learner.save, self._outbox)
        return {file.name: file.stat().st_size for file in self._outbox.iterdir()}

    async def read(self, name: str, offset: int) -> Any:
        return await asyncio.to_thread(np.fromfile, self._outbox / name, np.uint8, CHUNK_BYTES, offset=offset)


class RayLearners(OurLearners):
    def __init__(self, actors: list[Actor[_Seat]], version: int) -> None:
        self._actors, self.version, self.rate = actors, version, 0.0
        self._loop = asyncio.get_running_loop()

    @classmethod
    async def start(cls, cluster: Cluster, checkpoint: Checkpoint | None, stack: AsyncExitStack) -> Self:
        config, count, parcel = cluster.config, cluster.config.ray.learners, Parcel()
        parcel.add_model(config.model.name)
        parcel.add_model(config.distill.teacher)
        for each in checkpoints_to_restore(config, checkpoint):
            parcel.add_folder(each.path)
        actors = [Actor[_Seat](cluster, "learner", number, cluster.learner_needs) for number in range(count)]
        for actor in actors:
            stack.push_async_callback(actor.close)
        try:
            await asyncio.wait_for(all_or_none(actor.placed() for actor in actors), config.ray.timeout)
        except TimeoutError:
            raise cluster.no_room("learner", count, cluster.learner_needs) from None
        roots = await all_or_none(actor.load(parcel, _Seat.open) for actor in actors)
        host, port = await actors[0].call(_Seat.listen)
        copies = [checkpoint and Checkpoint(checkpoint.step, under(root, checkpoint.path)) for root in roots]
        learners = cls(actors, checkpoint.step if checkpoint else 0)
        learners.rate, *_ = await all_or_none(
            actor.call(_Seat.join, host, port, Team(actor.number, count), copy, config.model.name)
            for actor, copy in zip(actors, copies, strict=True)
        )
        return learners

    async def call[**P, R](self, method: Callable[Concatenate[Learner, P], R], /, *args: P.args, **_: P.kwargs) -> R:
        result: R
        result, self.version = await self._on_all(_Seat.call, method, *args)
        return result

    async def weights(self) -> Any:
        return await self._on_all(_Seat.weights)

    def save(self, folder: Path) -> None:
        def wait_for(work: Any) -> Any:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()

        for name, size in wait_for(self._on_all(_Seat.save)).items():
            with (folder / name).open("wb") as file:
                for offset in range(0, size, CHUNK_BYTES):
                    file.write(wait_for(self._actors[0].call(_Seat.read, name, offset)))

    async def _on_all(self, method: Any, *arguments: Any) -> Any:
        """The first learner's result. After any failure the others would wait for ever, so all are ended."""
        try:
            return (await all_or_none(actor.call(method, *arguments) for actor in self._actors))[0]
        except Exception as error:
            for actor in self._actors if len(self._actors) > 1 else ():
                actor.give_up(str(error))
            raise
