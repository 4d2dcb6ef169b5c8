"""Plays a config's environment with replies from a function instead of a model."""

import asyncio
from contextlib import AsyncExitStack

from rlrollout.config.loading import load_config
from rlrollout.model.chat import Chat
from rlrollout.orchestrator.startup import check_environment
from rlrollout.rollout.worker import RolloutWorker
from rlrollout.types import Completion, Group, Sampling, Stream

END = 1


class ScriptedPolicy:
    def __init__(self, chat, replies, seconds=0):
        """`replies` has each turn's text or ids, or is a function from the context's text to the reply."""
        self.chat, self.replies, self.seconds = chat, replies, seconds
        self.requests, self.turns = [], {}

    async def generate(self, request):
        self.requests.append(request)
        turn = self.turns[request.seed[:4]] = self.turns.get(request.seed[:4], -1) + 1
        if callable(self.replies):
            reply = self.replies(self.chat.tokenizer.decode(request.prompt_ids))
        else:
            reply = self.replies[min(turn, len(self.replies) - 1)]
        ids = [*self.chat.tokenizer.encode(reply), END] if isinstance(reply, str) else reply
        ids = ids[: request.max_new_tokens]
        await asyncio.sleep(self.seconds)
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids), truncated=ids[-1] != END)

    def end(self, conversation):
        pass


def play(project, replies, *overrides, groups=1, seconds=0):
    """The episodes of the first few tasks, and the policy."""

    async def scenario():
        config = load_config(project.config, ["rollout.max_new_tokens=200", *overrides])
        async with AsyncExitStack() as stack:
            environment, tasks = await check_environment(config, stack, training=True)
            await environment.open(tasks)
            chat = Chat(config.model)
            policy = ScriptedPolicy(chat, replies, seconds)
            worker = RolloutWorker(config, environment, chat, policy)
            played = [Group.of(n, task, config.rollout.group_size) for n, task in enumerate(tasks.train[:groups])]
            sampling = Sampling(Stream.TRAINING, 1.0, config.rollout.max_new_tokens)
            await asyncio.gather(*(worker.play(group, sampling) for group in played))
            assert environment.pool.busy == 0
            return [episode for group in played for episode in group.episodes], policy

    return asyncio.run(scenario())


def transcript(episode, policy):
    return policy.chat.tokenizer.decode(
        [token for turn in episode.turns for token in turn.prompt_ids + turn.completion_ids]
    )
