"""Episodes to imitate, tokenised exactly as sampled ones are: from transcripts, or from an environment's solutions."""

import logging
from collections.abc import Callable, Hashable

from rlrollout.config.schema import Config
from rlrollout.envs.base import Environment
from rlrollout.envs.play import Play
from rlrollout.envs.slots import all_or_none
from rlrollout.envs.transcripts import Transcript
from rlrollout.errors import EpisodeError, InputError
from rlrollout.model.chat import Chat
from rlrollout.rollout.worker import RolloutWorker
from rlrollout.types import Completion, Episode, Group, Request, Sampling, Stream, Task, Turn

logger = logging.getLogger(__name__)

_AT_ONCE = 16


def encode_transcript(chat: Chat, transcript: Transcript) -> Episode:
    episode = Episode(transcript.place, 0, 0)
    try:
        for messages, action in transcript.turns:
            if episode.turns:
                added = chat.encode_observation(episode.turns[-1].completion_ids, messages)
            else:
                added = chat.encode_prompt(messages, transcript.tools)
            ids = chat.encode_reply(action)
            episode.turns.append(Turn("", action.text, added, ids, [0.0] * len(ids), []))
    except InputError as error:
        raise InputError(f"{transcript.place}: {error}") from None
    size = sum(len(turn.prompt_ids) + len(turn.completion_ids) for turn in episode.turns)
    if size > chat.context_limit:
        raise InputError(
            f"{transcript.place}: it has {size} tokens, and the model's context holds {chat.context_limit}."
        )
    return episode


class _Solution:
    """A policy that says what it is told to."""

    def __init__(self, replies: list[list[int]]) -> None:
        self._replies = iter(replies)

    async def generate(self, request: Request) -> Completion:
        ids = next(self._replies, None)
        if ids is None:
            raise EpisodeError("The solution ended before the episode did")
        if len(ids) > request.max_new_tokens:
            raise InputError(
                f"A reference solution has a reply of {len(ids)} tokens, which the policy could not give. "
                f"Raise rollout.max_new_tokens or rollout.max_tokens."
            )
        return Completion(ids, [0.0] * len(ids), [])

    def end(self, conversation: Hashable) -> None:
        pass


async def play_solutions(
    config: Config, environment: Environment, chat: Chat, tasks: list[Task], on_done: Callable[[], None]
) -> list[Episode]:
    """Only those that succeed are kept."""

    async def solution_of(play: Play) -> _Solution:
        if (actions := await play.slot.solution()) is None:
            raise EpisodeError("It has no solution: give tasks an 'answer', or the class a method 'solution'")
        return _Solution(list(map(chat.encode_reply, actions)))

    worker = RolloutWorker(config, environment, chat, _Solution([]))
    groups = [Group.of(number, task, 1) for number, task in enumerate(tasks)]
    waiting, sampling = iter(groups), Sampling(Stream.DEMONSTRATION, 0.0, config.rollout.max_new_tokens)

    async def play_some() -> None:
        for group in waiting:
            await worker.play(group, sampling, solution_of)
            on_done()

    await all_or_none(play_some() for _ in range(_AT_ONCE))
    episodes = [group.episodes[0] for group in groups]
    if lost := [episode for episode in episodes if not episode.success]:
        first = lost[0]
        cause = first.reason or (f"It ran into {first.limit}" if first.limit else f"Its reward was {first.reward:g}")
        words = f"{len(lost)} of {len(episodes)} reference solutions did not succeed. {first.task_id}: {cause}."
        if len(lost) == len(episodes):
            raise InputError(f"warm_start.demonstrations: {words}")
        logger.warning(f"{words} They are left out.")
    return [episode for episode in episodes if episode.success]
