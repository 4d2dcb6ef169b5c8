"""A rollout worker for Gymnasium and PettingZoo environments."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing, suppress
from typing import Self

from rlrollout.batches import Batch
from rlrollout.config.environments import GymnasiumConfig
from rlrollout.config.schema import Config
from rlrollout.envs.control.games import Games
from rlrollout.errors import RunError
from rlrollout.model.small_network import Weights
from rlrollout.orchestrator.background import DaemonThread
from rlrollout.orchestrator.crew import seconds_since
from rlrollout.rollout.control import VectorPlayer
from rlrollout.sampler.small_policy import SmallPolicy, UniformPolicy
from rlrollout.types import Episode, Stream

_EVAL_COPIES = 32


class ControlWorker:
    def __init__(self, config: Config, games: Games) -> None:
        assert isinstance(config.env, GymnasiumConfig)
        self._config, self._games, self._size = config, games, config.env.pool_size
        self._players: dict[tuple[Stream, bool], VectorPlayer] = {}  # so that no purpose sees another's episodes
        self._weights: Weights = {}
        self.thread, self._closed = DaemonThread("environments"), False
        self._last_step: float | None = None
        self.version, self.busy_seconds = 0, 0.0

    @classmethod
    async def open(cls, config: Config, stack: AsyncExitStack) -> Self:
        assert isinstance(config.env, GymnasiumConfig)
        worker = cls(config, await asyncio.to_thread(Games, config.env, config.control.policies))
        stack.push_async_callback(worker.close)
        return worker

    @property
    def stuck_seconds(self) -> float:
        return seconds_since(self._last_step)

    async def load_weights(self, weights: Weights, version: int) -> None:
        self._weights, self.version = weights, version

    async def sample(self, stream: Stream, at_random: bool, length: int, number: int) -> tuple[Batch, list[Episode]]:
        """Also returns the episodes that are under way. `number` tells this worker's random stream from others'."""
        key, version, kind = (stream, at_random), self.version, UniformPolicy if at_random else SmallPolicy
        policies = {name: kind(layers) for name, layers in self._weights.items()}
        if key not in self._players:
            self._players[key] = self._player(self._size, stream, at_random, number, version)
        player, control = self._players[key], self._config.control
        return await self._timed(lambda: (player.sample(policies, version, length, control), player.unfinished))

    async def play(self, seeds: list[int], temperature: float) -> list[Episode]:
        policies, version = {name: SmallPolicy(layers) for name, layers in self._weights.items()}, self.version

        def play_all() -> list[Episode]:
            with closing(self._player(min(len(seeds), _EVAL_COPIES), Stream.EVALUATION, seeds[0])) as player:
                return player.play(policies, version, seeds, temperature)

        return await self._timed(play_all)

    async def close(self) -> None:
        def close_players() -> None:
            for player in self._players.values():
                player.close()

        self._closed = True
        with suppress(TimeoutError):  # an environment hangs
            await asyncio.wait_for(self.thread.run(close_players), 2)
        self.thread.close()

    def _player(self, size: int, *names: int) -> VectorPlayer:
        return VectorPlayer(self._games, size, (self._config.run.seed, *names), self._note_step)

    def _note_step(self) -> None:
        if self._closed:
            raise RunError("The run is closed.")
        self._last_step = time.monotonic()

    async def _timed[Result](self, work: Callable[[], Result]) -> Result:
        def run() -> Result:
            began = time.monotonic()
            try:
                return work()
            finally:
                self._last_step, self.busy_seconds = None, self.busy_seconds + time.monotonic() - began

        return await self.thread.run(run)
