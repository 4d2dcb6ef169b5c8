"""A language model's rollout worker, with its sampler and its environments."""

from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self

from rlrollout.config.schema import Config
from rlrollout.envs.base import Environment
from rlrollout.envs.play import Play
from rlrollout.errors import WorkerLost
from rlrollout.model.chat import Chat
from rlrollout.orchestrator.crew import Member, seconds_since
from rlrollout.orchestrator.placement import Sampler, place_policy_sampler
from rlrollout.orchestrator.progress import Progress
from rlrollout.orchestrator.startup import check_environment, load_chat
from rlrollout.rollout.random_policy import RandomPolicy
from rlrollout.rollout.worker import RolloutWorker
from rlrollout.types import Episode, Group, Json, Policy, Sampling, Stream

_PROBE_TOKENS = 8


class LanguageWorker:
    def __init__(self, config: Config, environment: Environment, chat: Chat, sampler: Sampler) -> None:
        self._config, self._environment, self._chat, self._sampler = config, environment, chat, sampler
        self._rollouts = RolloutWorker(config, environment, chat, sampler)

    @classmethod
    async def open(cls, config: Config, stack: AsyncExitStack) -> Self:
        """In a process of its own."""
        environment, tasks = await check_environment(config, stack, training=True)
        await environment.open(tasks)
        chat = await load_chat(config, environment, [], Progress())
        return cls(config, environment, chat, await place_policy_sampler(config, chat, stack))

    @property
    def version(self) -> int:
        return self._sampler.version

    @property
    def busy_seconds(self) -> float:
        return self._sampler.busy_seconds

    @property
    def stuck_seconds(self) -> float:
        return seconds_since(self._sampler.step_began)

    async def load_weights(self, weights: Any, version: int) -> None:
        await self._sampler.load_weights(weights, version)

    async def forget_prefixes(self) -> None:
        await self._sampler.forget_prefixes()

    async def play(self, group: Group, sampling: Sampling, trainer_state: Json, scored: bool) -> list[Episode]:
        async def at_random(_: Play) -> Policy:
            return RandomPolicy(self._chat, self.version)

        vars(self._environment.trainer_state).update(trainer_state)
        play = partial(self._rollouts.play, choose_policy=at_random if sampling.at_random else None)
        await (play(group, sampling) if scored else self._rollouts.reply(group, sampling))
        return group.episodes

    async def probe(self, prompt_ids: list[int], step: int) -> Episode:
        episode = Episode("probe", step, 0)
        sampling = Sampling(Stream.PROBE, self._config.rollout.temperature, _PROBE_TOKENS)
        await self._rollouts.continue_from(episode, prompt_ids, sampling)
        return episode


async def play_on(
    member: Member[LanguageWorker], group: Group, sampling: Sampling, trainer_state: Json, scored: bool = True
) -> None:
    """A lost worker's group is not played again, since its environments may have acted already."""
    try:
        group.episodes = await member.call(LanguageWorker.play, group, sampling, trainer_state, scored)
    except WorkerLost as error:
        group.lost = True
        for episode in group.episodes:
            episode.fail(str(error))
