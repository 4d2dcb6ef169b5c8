"""Slots that are connections to OpenEnv servers."""

import logging

from rlrollout.addresses import read_secret
from rlrollout.config.environments import OpenEnvConfig
from rlrollout.envs.openenv.connection import Connection, Refused, Servers
from rlrollout.envs.openenv.dialects import HELD_OUT_COUNTS, Dialect, choose_dialect
from rlrollout.envs.slots import Slot, SlotPool, all_or_none
from rlrollout.errors import EpisodeError, InputError, RunError
from rlrollout.types import Action, Json, Observation, Task

logger = logging.getLogger(__name__)


class Remote:
    def __init__(self, config: OpenEnvConfig) -> None:
        self.config = config
        token = read_secret("env.token_variable", config.token_variable)
        self.servers = Servers(config.url, token, config.step_timeout, config.reconnect_timeout)
        self.dialect: Dialect
        self.held_out_counts: dict[str, int] = {}
        self._warned_of_tier = False

    async def open(self, size: int, example: Task) -> SlotPool:
        """Returns once every connection has a place. Otherwise it leaves none open."""
        config = self.config
        bare = bool(config.action_field and config.observation_field)
        schema = None if bare else await self.servers.schema()
        self.dialect, self.held_out_counts = choose_dialect(config, schema), (schema or {}).get(HELD_OUT_COUNTS, {})
        # A handshake does not mean a place: only an answer does.
        probe = self.reset_frame(example) if bare else {"type": "state"}
        slots = [RemoteSlot(self, place) for place in range(size)]
        pool = SlotPool(slots)
        try:
            await all_or_none(slot.claim(probe, size) for slot in slots)
        except BaseException as error:
            await pool.close()
            if isinstance(error, EpisodeError):
                raise RunError(str(error)) from None
            raise
        return pool

    def reset_frame(self, task: Task) -> Json:
        data = {**self.config.args, **task.columns} | ({"prompt": task.prompt} if task.prompt else {})
        if "tier" in data:
            data[self.config.tier_field] = data.pop("tier")
        return {"type": "reset", "data": data}

    def check_tier(self, task: Task, observation: Observation) -> None:
        """A server drops the keys of a reset that it does not know, so only an echo shows that a tier took effect."""
        field = self.config.tier_field
        echoed = observation.info.get(field)
        if echoed is not None and str(echoed) != task.tier:
            raise InputError(f"The server was asked for {field}={task.tier} and gave {echoed}. Check env.tier_field.")
        if echoed is None and not self._warned_of_tier:
            self._warned_of_tier = True
            logger.warning(f"The server does not echo '{field}', so it may be ignoring the tiers (env.tier_field).")


class RemoteSlot(Slot):
    def __init__(self, remote: Remote, place: int) -> None:
        self._remote, self._connection = remote, Connection(remote.servers, place)

    async def claim(self, probe: Json, pool_size: int) -> None:
        try:
            await self._connection.begin(probe, pool_size)
        except Refused as refusal:
            if refusal.code == "FACTORY_ERROR":
                raise

    async def reset(self, task: Task) -> Observation:
        remote = self._remote
        data = await self._connection.begin(remote.reset_frame(task))
        observation = await remote.dialect.opening(self._connection, data)
        if task.tier:
            remote.check_tier(task, observation)
        return observation

    async def step(self, action: Action) -> Observation:
        return await self._remote.dialect.step(self._connection, action)

    async def finish(self) -> Observation:
        return await self._remote.dialect.finish(self._connection)

    async def close(self) -> None:
        await self._connection.close()
