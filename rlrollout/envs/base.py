"""What every kind of environment gives a run: tasks, slots to play them in, and scores."""

import asyncio
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from rlrollout.config.environments import SeededConfig
from rlrollout.config.schema import Config
from rlrollout.envs.play import Play
from rlrollout.envs.rewards.scorer import Scorer
from rlrollout.envs.slots import Slot, SlotPool, all_or_none, require_room
from rlrollout.envs.tasks import TaskSets, load_task_sets, make_task
from rlrollout.errors import EpisodeError
from rlrollout.types import ENV_VERDICT, Episode, Group, Json, Task

if TYPE_CHECKING:
    from rlrollout.model.chat import Chat

logger = logging.getLogger(__name__)

_MOST_SLOTS_BY_DEFAULT = 256


class Environment(ABC):
    single_turn = False

    def __init__(self, config: Config) -> None:
        self.config, env = config, config.env
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=config.run.steps, epoch=0.0)
        self.scorer = Scorer(env, self.trainer_state)
        self.rewards_are_levels = isinstance(env, SeededConfig) and env.step_rewards == "last"
        self.pool, self.least_pool_size = SlotPool([]), 1
        self._warned_of_success = False

    @abstractmethod
    async def make_pool(self, size: int, tasks: TaskSets) -> SlotPool: ...

    def require_room_for_groups(self) -> None:
        self.least_pool_size = self.config.rollout.group_size
        require_room(self.pool_size(), self.least_pool_size)

    def pool_size(self) -> int:
        """By default, room for every episode that this worker may run at once."""
        rollout = self.config.rollout
        at_once = (rollout.max_staleness + 1) * rollout.groups_per_step
        own = rollout.groups_per_step if rollout.steps else math.ceil(at_once / (self.config.ray.worker_count or 1))
        groups = min(own, _MOST_SLOTS_BY_DEFAULT // rollout.group_size)
        return self.config.env.pool_size or max(1, groups) * rollout.group_size

    async def load_tasks(self) -> TaskSets:
        """Also makes every check that needs neither the model nor the network."""
        tasks = await self.read_tasks()
        await self.check_tasks(tasks.train + tasks.held_out)
        return tasks

    async def read_tasks(self) -> TaskSets:
        return await asyncio.to_thread(load_task_sets, self.config.env, self.config.eval.tasks)

    async def check_tasks(self, tasks: list[Task]) -> None:
        await self.scorer.check(tasks)

    async def open(self, tasks: TaskSets) -> None:
        self.pool = await self.make_pool(self.pool_size(), tasks)

    def make_tasks(self, label: str, rows: Iterable[str | Mapping[str, Any]], first_number: int = 1) -> list[Task]:
        """From rows as in a task file, or bare prompts."""
        return [
            make_task(f"{label} {number}", {"prompt": row} if isinstance(row, str | list) else row, self.config.env)
            for number, row in enumerate(rows, first_number)
        ]

    def use_tokens_of(self, chat: "Chat") -> None:
        self.scorer.use_tokens_of(chat)

    def task_for(self, request: Json, tasks: TaskSets) -> Task:
        """For a client's reset: the task that it spells out, or else the one that its seed and tier pick."""
        env = self.config.env
        if request.keys() - {"seed", "tier"} or env.tasks_are_seeds:
            tiers = env.tiers if isinstance(env, SeededConfig) else None
            return make_task(
                "the task", ({"tier": tiers[request["seed"] % len(tiers)]} if tiers else {}) | request, env
            )
        return tasks.pick(request["seed"], request.get("tier"))

    def start(self, slot: Slot) -> Play:
        return Play(slot, levels=self.rewards_are_levels)

    async def play(
        self, group: Group, take_turns: Callable[[Episode, Play], Awaitable[None]], *, at_once: bool
    ) -> None:
        """Resets a slot for each member, and leaves every episode scored or failed."""

        async def play_one(episode: Episode, play: Play) -> None:
            try:
                await play.reset(group.task)
                await take_turns(episode, play)
            except EpisodeError as error:
                episode.fail(str(error))

        async def play_wave(episodes: list[Episode]) -> list[tuple[Episode, Play]]:
            slots = await self.pool.take(len(episodes))
            members = list(zip(episodes, map(self.start, slots), strict=True))
            await self.pool.run(slots, (play_one(*member) for member in members))
            return members

        waves = [group.episodes] if at_once else [[episode] for episode in group.episodes]
        played = [member for wave in await all_or_none(map(play_wave, waves)) for member in wave]
        await self.score(group.task, [member for member in played if member[0].status != "failed"])

    async def score(self, task: Task, played: list[tuple[Episode, Play]]) -> None:
        """Leaves each episode scored, with its slot's rewards and the reward functions' together, or failed."""
        env = self.config.env
        for episode, play in played:
            unrewarded = play.reward is None and play.observation.stopped and not env.reward
            episode.reward = 0.0 if unrewarded else play.reward
        if played:
            episodes = [episode for episode, _ in played]
            await self.scorer.score(task, episodes, [play.observation.attributes for _, play in played])
        for episode, play in played:
            if episode.reward is not None:
                episode.success = self._succeeded(episode, play)

    def _succeeded(self, episode: Episode, play: Play) -> bool:
        """By the first that there is of `success_reward`, the slot's flag, its reward, and the first function."""
        env = self.config.env
        if env.success_reward or (play.success is None and play.reward is None):
            return bool(episode.success)
        if play.success is not None:
            if play.reward is None:  # otherwise nothing in its record would show whose verdict it is
                episode.extra[ENV_VERDICT] = play.success
            return play.success
        if play.reward == 0 and episode.success and not self._warned_of_success:
            self._warned_of_success = True
            logger.warning(
                "Success is judged on the environment's own reward, which was 0 for an episode that env.reward passed. "
                "To judge on a function, set env.success_reward, or have step give None as its reward."
            )
        assert env.success_threshold is not None  # only env.kind gymnasium may have none
        return (play.reward or 0.0) >= env.success_threshold

    async def close(self) -> None:
        await self.pool.close()
        await self.scorer.close()
