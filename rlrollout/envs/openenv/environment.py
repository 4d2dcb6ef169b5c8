"""`env.kind: openenv`."""

import logging

from rlrollout.config.environments import OpenEnvConfig
from rlrollout.config.schema import Config
from rlrollout.envs.base import Environment
from rlrollout.envs.openenv.connection import TooSmall
from rlrollout.envs.openenv.remote import Remote
from rlrollout.envs.slots import SlotPool
from rlrollout.envs.tasks import TaskSets

logger = logging.getLogger(__name__)


class OpenEnvEnvironment(Environment):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert isinstance(config.env, OpenEnvConfig)
        self._remote = Remote(config.env)

    async def open(self, tasks: TaskSets) -> None:
        await super().open(tasks)
        tasks.drop_repeats(self._remote.held_out_counts)

    async def make_pool(self, size: int, tasks: TaskSets) -> SlotPool:
        try:
            return await self._remote.open(size, tasks.train[0])
        except TooSmall as error:
            if self.config.env.pool_size or error.capacity < self.least_pool_size:
                raise TooSmall(self.config.env.pool_size or self.least_pool_size, error.capacity) from None
            logger.info(f"The servers hold {error.capacity} sessions, so that is the pool's size.")
            return await self._remote.open(error.capacity, tasks.train[0])
