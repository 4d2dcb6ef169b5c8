"""One client's frames, played in one of our slots."""

import math
import uuid
from typing import Any, Literal, Protocol

import orjson
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from rlrollout.envs.openenv.dialects import NATIVE_MARK
from rlrollout.envs.play import Play
from rlrollout.envs.slots import Slot
from rlrollout.errors import EpisodeError, InputError, RlrolloutError
from rlrollout.types import Action, Episode, Json, Message, Observation, Task, ToolCall, Turn


class _Call(BaseModel):
    name: str
    arguments: Json = {}


class WireAction(BaseModel):
    """A reply as `text`, or one of OpenEnv's tool actions. `finish` ends the episode as a limit would."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={NATIVE_MARK: 1, "required": ["text"]})

    text: str | None = Field(None, validation_alias=AliasChoices("text", "command", "message"))
    type: Literal["list_tools", "call_tool", "finish"] | None = None
    tool_calls: tuple[_Call, ...] = ()
    tool_name: str = ""
    arguments: Json | None = None
    metadata: Json | None = None


class WireObservation(BaseModel):
    text: str
    messages: list[Message] | None = None
    tools: list[Json] | None = None
    task_achieved: bool | None = None
    truncated: bool = False
    metadata: Json = {}


SCHEMA = {
    "action": WireAction.model_json_schema(),
    "observation": WireObservation.model_json_schema(),
    "state": {"type": "object", "properties": {"episode_id": {"type": "string"}, "step_count": {"type": "integer"}}},
}


def error_frame(code: str, message: str, **details: Any) -> Json:
    return {"type": "error", "data": {"message": message, "code": code, **details}}


class Referee(Protocol):
    """What a session needs from the server as a whole."""

    async def task_for(self, request: Json) -> Task: ...

    async def score(self, task: Task, episode: Episode, play: Play) -> Episode: ...


class Session:
    def __init__(self, referee: Referee, slot: Slot, max_turns: int, levels: bool) -> None:
        self._referee, self._slot, self._max_turns, self._levels = referee, slot, max_turns, levels
        self._play: Play | None = None
        self._task, self._episode = Task("", ""), Episode("", 0, 0)
        self._episode_id: object = None
        self._tools: list[Json] = []

    async def answer(self, message: str | bytes) -> Json | None:
        """None means that the client said goodbye."""
        try:
            frame = orjson.loads(message)
        except ValueError as error:
            return error_frame("INVALID_JSON", f"Invalid JSON: {error}")
        if not isinstance(frame, dict) or not isinstance(data := frame.get("data", {}), dict):
            return error_frame("VALIDATION_ERROR", "A frame and its 'data' are JSON objects.")
        try:
            match frame.get("type"):
                case "step":
                    return await self._step(WireAction.model_validate(data))
                case "reset":
                    return await self._reset(data)
                case "state":
                    steps = self._play.steps if self._play else 0
                    return {"type": "state", "data": {"episode_id": self._episode_id, "step_count": steps}}
                case "close":
                    return None
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)
            return error_frame("VALIDATION_ERROR", "The action does not fit the schema.", errors=problems)
        except RlrolloutError as error:
            self._play = None
            return error_frame("VALIDATION_ERROR" if isinstance(error, InputError) else "EXECUTION_ERROR", str(error))
        return error_frame("UNKNOWN_TYPE", "The types are reset, step, state and close.")

    async def _reset(self, data: Json) -> Json:
        self._episode_id = data.pop("episode_id", None) or uuid.uuid4().hex
        self._task = task = await self._referee.task_for(data)
        self._play = play = Play(self._slot, levels=self._levels)
        self._episode = Episode(task.id, 0, 0)
        observation = await play.reset(task)
        observation.content, self._tools = play.opening, observation.tools or []
        return _frame(observation, {"tools": observation.tools, "tier": task.columns.get("tier")})

    async def _step(self, wire: WireAction) -> Json:
        play = self._play
        if play is None or play.done:
            raise EpisodeError("There is no episode in progress. Send a reset first.")
        if wire.type == "list_tools":
            functions = (tool["function"] for tool in self._tools)
            tools = [
                {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions
            ]
            return _frame(Observation(), {"tools": tools})
        if wire.type is None and wire.text is None:
            missing = {"type": "missing", "loc": ["text"], "msg": "Field required"}
            return error_frame("VALIDATION_ERROR", "The action needs 'text'.", errors=[missing])
        calls = tuple(ToolCall(call.name, call.arguments) for call in wire.tool_calls)
        if wire.type == "call_tool":
            calls = (ToolCall(wire.tool_name, wire.arguments or {}),)
        observation, earlier = Observation(), len(play.rewards)
        if wire.type != "finish":
            self._episode.turns.append(Turn(play.observation.text, wire.text or "", [], [], [], []))
            observation = await play.step(Action(wire.text or "", calls))
        if not play.done and (wire.type == "finish" or play.steps >= self._max_turns):
            await play.finish()
            observation.done = observation.truncated = True
        if observation.done:
            await self._score(play, observation, math.fsum(play.rewards[:earlier]))
        if wire.type == "call_tool":
            result = {"content": [{"type": "text", "text": observation.text}], "data": observation.text}
            return _frame(observation, {"tool_name": wire.tool_name, "result": result})
        return _frame(observation, {})

    async def _score(self, play: Play, last: Observation, earned: float) -> None:
        episode = self._episode
        episode.turns = episode.turns or [Turn("", "", [], [], [], [])]
        episode = await self._referee.score(self._task, episode, play)
        if episode.reward is None:
            raise EpisodeError(str(episode.reason))
        last.reward, last.success = round(episode.reward - earned, 12), episode.success


def _frame(observation: Observation, more: Json) -> Json:
    fields: Json = {"text": observation.text, "metadata": observation.info}
    if not isinstance(observation.content, str):
        fields["messages"] = observation.content
    if observation.done:
        fields |= {"task_achieved": observation.success, "truncated": observation.truncated}
    if more:
        fields |= {name: value for name, value in more.items() if value is not None}
    return {
        "type": "observation",
        "data": {"observation": fields, "reward": observation.reward, "done": observation.done},
    }
