"""One episode, turn by turn. Tokens are only ever appended."""

import asyncio
import math
import time
from dataclasses import dataclass
from functools import partial

from rlrollout.config.schema import RolloutConfig
from rlrollout.envs.play import Play
from rlrollout.errors import EpisodeError
from rlrollout.model.chat import MOST_CHARACTERS_A_TOKEN, Chat
from rlrollout.model.tool_calls import read_calls
from rlrollout.types import (
    LOGGED_CHARACTERS,
    Action,
    Episode,
    Json,
    Observation,
    Policy,
    Request,
    Sampling,
    Turn,
    as_messages,
)

_UNREADABLE_CALL = "Error: the tool call could not be read."
_CHARACTERS_ON_THE_LOOP = 4000


@dataclass
class Conversation:
    chat: Chat
    limits: RolloutConfig
    sampling: Sampling
    policy: Policy
    episode: Episode
    seed: tuple[int, ...]
    single_turn: bool

    async def run(self, play: Play, openings: dict[str, list[int]]) -> None:
        """`play` has been reset. A group shares `openings`, so that equal prompts are encoded once."""
        try:
            await self._take_turns(play, openings)
        finally:
            if not self.single_turn:
                self.policy.end(id(self.episode))
        if not play.done:
            last = self.episode.turns[-1]
            if (due := (await play.finish()).reward) is not None:
                last.reward = (last.reward or 0.0) + due
        elif play.observation.truncated:
            self.episode.limit = "the environment's own"
        elif any(turn.truncated for turn in self.episode.turns):
            self.episode.limit = "rollout.max_new_tokens"
        self.episode.truncated = self.episode.limit is not None

    async def _take_turns(self, play: Play, openings: dict[str, list[int]]) -> None:
        episode, limits, tools = self.episode, self.limits, play.observation.tools
        deadline = time.monotonic() + (limits.max_seconds or math.inf)
        room = min(self.chat.context_limit, limits.max_tokens or self.chat.context_limit)
        if (key := repr((play.opening, tools))) not in openings:
            openings[key] = self._encode_opening(play, room)
        shown, added = play.opening[-1].get("content") or "", openings[key]
        context: list[int] = []
        while True:
            context = context + added
            turn = await self.reply(context, shown, added, room - len(context))
            context = context + turn.completion_ids
            observation = await self._act(play, turn, tools)
            shown = observation.text
            episode.last_observation = shown[:LOGGED_CHARACTERS] or None
            if play.done:
                return
            if len(episode.turns) >= limits.max_turns:
                episode.limit = "rollout.max_turns"
            elif time.monotonic() >= deadline:
                episode.limit = "rollout.max_seconds"
            elif fitting := await self._encode_observation(turn, observation, room - len(context)):
                added = fitting
                continue
            else:
                episode.limit = "rollout.max_tokens"
            return

    def _encode_opening(self, play: Play, room: int) -> list[int]:
        if not play.opening:
            raise EpisodeError("The reset gave no text, and the task has no prompt. Set env.system to say what to do")
        shown = play.observation.text
        if len(shown) < room * MOST_CHARACTERS_A_TOKEN:
            ids = self.chat.encode_prompt(play.opening, play.observation.tools, trusted=not shown)
            if len(ids) < room:
                return ids
        raise EpisodeError(f"The first prompt leaves no room for a reply in {room} tokens (rollout.max_tokens)")

    async def reply(self, context: list[int], shown: str, added: list[int], room: int) -> Turn:
        turns, sampling = self.episode.turns, self.sampling
        seed = (*self.seed, len(turns)) if turns else self.seed
        key = None if self.single_turn else id(self.episode)
        request = Request(context, min(sampling.max_new_tokens, room), sampling.temperature, seed, key)
        reply = await self.policy.generate(request)
        text = self.chat.decode_reply(reply.ids)
        turns.append(Turn(shown, text, added, reply.ids, reply.logprobs, reply.versions, truncated=reply.truncated))
        return turns[-1]

    async def _act(self, play: Play, turn: Turn, tools: list[Json] | None) -> Observation:
        calls = read_calls(turn.text, tools) if tools else ()
        if calls is None:
            return Observation([{"role": "tool", "name": "", "content": _UNREADABLE_CALL}])
        observation = await play.step(Action(turn.text, calls))
        turn.reward = observation.reward
        return observation

    async def _encode_observation(self, turn: Turn, observation: Observation, room: int) -> list[int] | None:
        """None if it leaves no room for a reply."""
        size = len(observation.text)
        if size > room * MOST_CHARACTERS_A_TOKEN:
            return None
        encode = partial(self.chat.encode_observation, turn.completion_ids, as_messages(observation.content))
        ids = await asyncio.to_thread(encode) if size > _CHARACTERS_ON_THE_LOOP else encode()
        return ids if len(ids) < room else None
