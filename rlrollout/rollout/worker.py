"""Plays a group: each member's conversation in a slot of its own, then the group's scores."""

import logging
from collections.abc import Awaitable, Callable

from rlrollout.config.schema import Config
from rlrollout.envs.base import Environment
from rlrollout.envs.play import Play
from rlrollout.envs.slots import all_or_none
from rlrollout.errors import InputError
from rlrollout.model.chat import Chat
from rlrollout.rollout.conversation import Conversation
from rlrollout.rollout.prompts import encode_task
from rlrollout.types import Episode, Group, Policy, Sampling, Stream

logger = logging.getLogger(__name__)

PolicyChoice = Callable[[Play], Awaitable[Policy]]


class RolloutWorker:
    def __init__(self, config: Config, environment: Environment, chat: Chat, policy: Policy) -> None:
        self._config, self._environment, self._chat, self._policy = config, environment, chat, policy
        self._warned_of_openings = False

    async def play(self, group: Group, sampling: Sampling, choose_policy: PolicyChoice | None = None) -> None:
        """Leaves every episode scored or failed. `choose_policy` is asked after each reset."""
        training = sampling.stream is Stream.TRAINING
        openings: dict[str, list[int]] = {}

        async def converse(episode: Episode, play: Play) -> None:
            policy = await choose_policy(play) if choose_policy else self._policy
            await self._conversation(episode, sampling, policy, self._environment.single_turn).run(play, openings)

        await self._environment.play(group, converse, at_once=training)
        if len(openings) > 1 and not self._warned_of_openings:
            self._warned_of_openings = True
            logger.warning(
                f"The members of {group.task.id} were shown different tasks, which makes their rewards hard to "
                "compare. The environment's reset should depend only on its seed and the task."
            )
        if training:
            for episode in group.episodes:
                self._shape_reward(episode)

    async def reply(self, group: Group, sampling: Sampling) -> None:
        """One reply each to the task's prompt, with no environment and no score."""
        try:
            prompt_ids = encode_task(self._chat, group.task)
        except InputError as error:
            for episode in group.episodes:
                episode.fail(str(error))
            return
        shown = group.task.messages[-1].get("content") or ""
        await all_or_none(self.continue_from(episode, prompt_ids, sampling, shown) for episode in group.episodes)

    async def continue_from(self, episode: Episode, prompt_ids: list[int], sampling: Sampling, shown: str = "") -> None:
        room = self._chat.context_limit - len(prompt_ids)
        await self._conversation(episode, sampling, self._policy, single_turn=True).reply(
            prompt_ids, shown, prompt_ids, room
        )
        episode.truncated = episode.turns[0].truncated

    def _conversation(self, episode: Episode, sampling: Sampling, policy: Policy, single_turn: bool) -> Conversation:
        seed = (self._config.run.seed, sampling.stream, episode.group, episode.member)
        return Conversation(self._chat, self._config.rollout, sampling, policy, episode, seed, single_turn)

    def _shape_reward(self, episode: Episode) -> None:
        rollout = self._config.rollout
        if episode.reward is None:
            if self._config.env.failure_reward is not None and episode.sampled_tokens:
                episode.reward, episode.status = self._config.env.failure_reward, "pending"
                episode.extra["failure"] = episode.reason
        elif rollout.overlong_tokens:
            longest = max(len(turn.completion_ids) for turn in episode.turns)
            episode.reward += (
                min(0, rollout.max_new_tokens - rollout.overlong_tokens - longest) / rollout.overlong_tokens
            )
