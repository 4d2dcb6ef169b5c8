"""`env.kind: python`: a user's class, with a process for each slot."""

import asyncio
from contextlib import suppress
from functools import partial

from rlrollout.config.environments import PythonConfig
from rlrollout.config.schema import Config
from rlrollout.envs.base import Environment
from rlrollout.envs.python import host
from rlrollout.envs.slots import SlotPool
from rlrollout.envs.tasks import TaskSets
from rlrollout.envs.workers.process import WorkerForker, WorkerProcess
from rlrollout.envs.workers.slot import ProcessSlot
from rlrollout.errors import EpisodeError, InputError, RunError
from rlrollout.types import Action, Observation, Task

_CLOSE_SECONDS = 3


class PythonSlot(ProcessSlot):
    def __init__(self, forker: WorkerForker, config: PythonConfig) -> None:
        super().__init__(forker, config.step_timeout)
        self._config = config

    async def build(self) -> None:
        await self.call(host.build, self._config.target, self._config.args, bool(self._config.reward))

    async def reset(self, task: Task) -> Observation:
        await self.ensure_started()
        return await self.call(host.reset, {"prompt": task.prompt, **task.columns})

    async def step(self, action: Action) -> Observation:
        return await self.call(host.step, *action)

    async def finish(self) -> Observation:
        return await self.call(host.finish)

    async def solution(self) -> list[Action] | None:
        return await self.call(host.solution)

    async def close(self) -> None:
        if self.worker:
            await dismiss(self.worker)


async def dismiss(worker: WorkerProcess) -> None:
    """Gives the user's `close` a moment, and ends the process."""
    try:
        with suppress(TimeoutError, RunError):
            await asyncio.wait_for(worker.call(host.close), _CLOSE_SECONDS)
    finally:
        await worker.close()


class PythonEnvironment(Environment):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert isinstance(config.env, PythonConfig)
        self._env = config.env
        self.forker = WorkerForker(partial(host.preload, config.env.target))

    async def make_pool(self, size: int, tasks: TaskSets) -> SlotPool:
        return SlotPool(PythonSlot(self.forker, self._env) for _ in range(size))

    async def check_tasks(self, tasks: list[Task]) -> None:
        await super().check_tasks(tasks)
        columns = {"prompt"}.union(*(task.columns for task in tasks))
        slot = PythonSlot(self.forker, self._env)
        try:
            await slot.ensure_started()
            assert slot.worker
            await slot.worker.call(host.check, columns, bool(self._env.reward))
        except (EpisodeError, RunError) as error:
            raise InputError(f"env.target: {str(error).rstrip('.')}.") from None
        finally:
            await slot.close()

    async def close(self) -> None:
        await super().close()
        await self.forker.close()
