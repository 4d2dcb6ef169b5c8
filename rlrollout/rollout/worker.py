"""Plays a group: each member's reply from the policy, then the group's scores from the environment."""

import asyncio

from rlrollout.config.schema import Config
from rlrollout.envs.dataset import DatasetEnvironment
from rlrollout.errors import InputError
from rlrollout.model.chat import Chat
from rlrollout.types import Episode, Group, Policy, Request, Sampling, Stream, Task, Turn

_TEMPLATE_ALLOWANCE = 1024  # tokens that a chat template may add to a prompt
_MAX_MEASURED_PROMPTS = 2000


class RolloutWorker:
    def __init__(self, config: Config, environment: DatasetEnvironment, chat: Chat, policy: Policy) -> None:
        self._config, self._environment, self._chat, self._policy = config, environment, chat, policy

    async def play(self, group: Group, sampling: Sampling) -> None:
        """Leaves every episode scored or failed."""
        await self.reply(group, sampling)
        if answered := [episode for episode in group.episodes if episode.status != "failed"]:
            await self._environment.score(group.task, answered)
        if sampling.stream is Stream.TRAINING:
            for episode in group.episodes:
                self._shape_reward(episode)

    async def reply(self, group: Group, sampling: Sampling) -> None:
        try:
            prompt_ids = encode_task(self._chat, group.task)
        except InputError as error:
            for episode in group.episodes:
                episode.fail(str(error))
            return
        room = min(sampling.max_new_tokens, self._chat.context_limit - len(prompt_ids))

        async def reply_as(episode: Episode) -> None:
            seed = (self._config.run.seed, sampling.stream, group.id, episode.member)
            reply = await self._policy.generate(Request(prompt_ids, room, sampling.temperature, seed))
            text, prompt = self._chat.decode_reply(reply.ids), group.task.messages[-1].get("content") or ""
            episode.turns.append(Turn(prompt, text, prompt_ids, reply.ids, reply.logprobs, reply.versions))
            episode.truncated = reply.truncated

        await asyncio.gather(*map(reply_as, group.episodes))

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


def encode_task(chat: Chat, task: Task) -> list[int]:
    try:
        ids = chat.encode_prompt(task.messages)
    except InputError as error:
        raise InputError(f"{task.id}: {error}") from None
    if not 0 < len(ids) < chat.context_limit:
        raise InputError(
            f"{task.id}: the prompt has {len(ids)} tokens, which leaves no room for a reply in the model's "
            f"context of {chat.context_limit}."
        )
    return ids


def check_prompts(chat: Chat, tasks: list[Task]) -> None:
    """Encodes the prompts that could be refused: one of each pattern of roles, and the longest."""
    patterns: dict[tuple[str, ...], Task] = {}
    long = []
    for task in tasks:
        messages = task.messages
        patterns.setdefault(tuple(message["role"] for message in messages), task)
        size = sum(len(str(message.get("content")).encode(errors="replace")) for message in messages)
        if size + _TEMPLATE_ALLOWANCE >= chat.context_limit:
            long.append((size, task))
    long.sort(key=lambda entry: -entry[0])
    for task in [*patterns.values(), *(task for _, task in long[:_MAX_MEASURED_PROMPTS])]:
        encode_task(chat, task)
