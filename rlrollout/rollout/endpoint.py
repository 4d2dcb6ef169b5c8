"""Plays groups with a model behind an OpenAI-compatible URL. There are no tokens, so it can only be evaluated."""

import asyncio
import json
import os
from functools import partial
from typing import Any

from openai import APIConnectionError, APIError, APIStatusError
from openai.types.chat.chat_completion import Choice

from rlrollout.addresses import side_client, without_secret
from rlrollout.config.schema import Config
from rlrollout.envs.base import Environment
from rlrollout.envs.play import Play
from rlrollout.errors import EpisodeError, InputError, RunError, describe
from rlrollout.types import Action, Episode, Group, Json, Message, Sampling, ToolCall, Turn, as_messages

KEY_VARIABLE = "RLROLLOUT_ENDPOINT_KEY"

_REQUESTS_AT_ONCE = 16
_LASTING_STATUSES = (401, 403, 404)


class EndpointWorker:
    def __init__(self, config: Config, environment: Environment, url: str, model: str | None) -> None:
        self._limits, self._environment, self._url, self._model = config.rollout, environment, url, model
        self._key, self._room = os.environ.get(KEY_VARIABLE), asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._answered = False
        self.client = side_client(url, self._key)

    async def find_model(self) -> str:
        if not self._model:
            try:
                names = [model.id async for model in self.client.models.list()]
            except APIError as error:
                raise RunError(f"--endpoint: cannot list the models at {self._url}. {self._words(error)}") from None
            if len(names) != 1:
                raise InputError(f"--endpoint: choose with --endpoint-model from: {', '.join(names[:30])}.")
            self._model = names[0]
        return self._model

    async def play(self, group: Group, sampling: Sampling) -> None:
        await self._environment.play(group, partial(self._take_turns, sampling=sampling), at_once=False)

    async def _take_turns(self, episode: Episode, play: Play, sampling: Sampling) -> None:
        messages, tools = list(play.opening), play.observation.tools
        while not play.done and len(episode.turns) < self._limits.max_turns:
            choice = await self._ask(messages, tools, sampling)
            reply, cut = choice.message, choice.finish_reason == "length"
            shown = str(messages[-1].get("content") or "")
            episode.turns.append(turn := Turn(shown, reply.content or "", [], [], [], [], truncated=cut))
            asked: list[Any] = reply.tool_calls or []
            calls = tuple(ToolCall(call.function.name, _arguments(call.function.arguments)) for call in asked)
            observation = await play.step(Action(turn.text, calls))
            turn.reward, ids = observation.reward, (call.id for call in asked)
            messages.append({"role": "assistant", "content": turn.text})
            if asked:
                messages[-1]["tool_calls"] = [call.model_dump() for call in asked]
            for message in as_messages(observation.content) or [{"role": "user", "content": ""}]:
                call_id = next(ids, None) if message["role"] == "tool" else None
                as_user = {"role": "user"} if message["role"] == "tool" else {}
                messages.append(message | ({"tool_call_id": call_id} if call_id else as_user))
        episode.truncated = not play.done or play.observation.truncated or any(t.truncated for t in episode.turns)
        if not play.done:
            await play.finish()

    async def _ask(self, messages: list[Message], tools: list[Json] | None, sampling: Sampling) -> Choice:
        request: Json = {"messages": messages, "temperature": sampling.temperature} | (
            {"tools": tools} if tools else {}
        )
        try:
            async with self._room:
                answer = await self.client.chat.completions.create(
                    model=self._model or "", max_completion_tokens=sampling.max_new_tokens, **request
                )
        except APIError as error:
            lasting = isinstance(error, APIStatusError) and error.status_code in _LASTING_STATUSES
            if lasting or (isinstance(error, APIConnectionError) and not self._answered):
                advice = f" Its key goes in {KEY_VARIABLE}." if lasting and not self._key else ""
                raise RunError(f"--endpoint: {self._url} cannot be used. {self._words(error)}{advice}") from None
            raise EpisodeError(f"The endpoint failed. {self._words(error)}") from None
        self._answered = True
        if not (choices := getattr(answer, "choices", None)):
            raise EpisodeError("The endpoint's answer holds no choice")
        choice: Choice = choices[0]
        return choice

    def _words(self, error: Exception) -> str:
        return without_secret(describe(error), self._key)[:300]


def _arguments(text: str) -> Json:
    """Those that cannot be read are left out, and the tool tells the model what is missing."""
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError):
        return {}
