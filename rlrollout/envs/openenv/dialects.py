"""How a reply becomes a server's action, and its answer an observation."""

import json
import logging
import re
from typing import Any

from rlrollout.config.environments import OpenEnvConfig
from rlrollout.envs.openenv.connection import Connection, Refused, encode
from rlrollout.envs.python.results import as_text
from rlrollout.errors import EpisodeError, InputError, suggest
from rlrollout.types import Action, Json, Observation

logger = logging.getLogger(__name__)

NATIVE_MARK = "x-rlrollout"  # in the action schema of our own server
HELD_OUT_COUNTS = "x-rlrollout-held-out"  # in its whole schema, if it has only so many held-out tasks

_ENVELOPE = {"metadata", "reward", "done"}
_FLAGS = {"task_achieved", "truncated"}
_TOOL_FAULTS = {"transport_error", "timeout"}


class Dialect:
    """The reply is one field of the action: as it is where that takes text, and otherwise read as JSON."""

    def __init__(
        self, config: OpenEnvConfig, field: str | None, shown: list[str] | None, takes_text: bool = True
    ) -> None:
        self._config, self._field, self._shown, self._takes_text = config, field, shown, takes_text

    async def opening(self, connection: Connection, data: Json) -> Observation:
        observation = self.read(data, at_reset=True)
        observation.reward = None
        return observation

    async def step(self, connection: Connection, action: Action) -> Observation:
        value: Any = action.text if self._takes_text else _json_in(action.text, self._field is None)
        if self._field is None and not isinstance(value, dict):
            return Observation("Invalid action: reply with one JSON object.")
        try:
            return self.read(await _step(connection, {self._field: value} if self._field else value))
        except Refused as refusal:
            return self._explain(refusal)

    async def finish(self, connection: Connection) -> Observation:
        return Observation(done=True, stopped=True)

    def read(self, data: Json, *, at_reset: bool = False) -> Observation:
        fields, reward, done = data.get("observation"), data.get("reward"), data.get("done")
        if not (isinstance(fields, dict) and isinstance(reward, int | float | None) and isinstance(done, bool | None)):
            raise EpisodeError(f"The server sent a malformed observation: {json.dumps(data)[:120]}")
        metadata = fields.get("metadata")
        info = {**metadata, **fields} if metadata and isinstance(metadata, dict) else fields
        success = info.get(self._config.success_field or "task_achieved")
        if success is None and done and self._config.success_field:
            raise EpisodeError(f"The last observation has no '{self._config.success_field}' (env.success_field)")
        return Observation(
            self._content(fields, at_reset),
            None if reward is None else float(reward),
            bool(done),
            None if success is None else bool(success),
            info.get("truncated") is True,
            info=info,
        )

    def _content(self, fields: Json, at_reset: bool) -> Any:
        shown = self._shown
        if shown and not fields.keys() & shown:
            if self._config.observation_field and not at_reset:
                raise InputError(
                    f"env.observation_field: the server sends no '{shown[0]}'. {suggest(shown[0], fields)}"
                )
            shown = None
        if shown and len(shown) == 1:
            return as_text(fields[shown[0]])
        names = shown or [name for name in fields if name not in _ENVELOPE | _FLAGS]
        return "\n".join(f"{name}: {as_text(fields[name])}" for name in names if fields.get(name) not in (None, "", []))

    def _explain(self, refusal: Refused) -> Observation:
        """An action that the policy got wrong is an observation. One that the config got wrong is not."""
        problems = [each for each in refusal.details.get("errors") or [] if isinstance(each, dict)]
        if refusal.code != "VALIDATION_ERROR" or not problems:
            raise refusal
        words = "; ".join(f"{'.'.join(map(str, each.get('loc', ())))}: {each.get('msg')}" for each in problems)
        if self._field and any(
            e.get("type") in ("missing", "extra_forbidden") and len(e.get("loc", ())) == 1 for e in problems
        ):
            raise InputError(f"env.action_field: the server refuses an action of only '{self._field}': {words}.")
        return Observation(f"Invalid action: {words}.")


class DescribedDialect(Dialect):
    """The reply is the whole action, as JSON, so the first observation says what that looks like."""

    def __init__(self, config: OpenEnvConfig, shown: list[str] | None, fields: Json) -> None:
        super().__init__(config, None, shown, takes_text=False)
        outline = {name: schema.get("enum") or schema.get("type", "any") for name, schema in fields.items()}
        self._instruction = f"Reply with one JSON object with these fields: {json.dumps(outline)}"

    async def opening(self, connection: Connection, data: Json) -> Observation:
        observation = await super().opening(connection, data)
        observation.content = f"{observation.content}\n\n{self._instruction}".strip()
        return observation


class ToolDialect(Dialect):
    """OpenEnv's tool environments. A reply without a call ends the episode."""

    async def opening(self, connection: Connection, data: Json) -> Observation:
        observation = await super().opening(connection, data)
        listed = self.read(await _step(connection, {"type": "list_tools"}), at_reset=True).info.get("tools")
        if not (isinstance(listed, list) and listed and all(isinstance(t, dict) and "name" in t for t in listed)):
            raise EpisodeError("The server's action has no fields, and it lists no tools")
        functions = (
            {"name": tool["name"], "description": tool.get("description") or "", "parameters": tool.get("input_schema")}
            for tool in listed
        )
        observation.tools = [{"type": "function", "function": function} for function in functions]
        return observation

    async def step(self, connection: Connection, action: Action) -> Observation:
        last, messages, rewards = Observation(done=True, stopped=True), [], []
        for name, arguments in action.tool_calls:
            last = self.read(await _step(connection, {"type": "call_tool", "tool_name": name, "arguments": arguments}))
            messages.append({"role": "tool", "name": name, "content": _tool_result(last.info)})
            rewards += [] if last.reward is None else [last.reward]
            if last.done:
                break
        last.content = messages
        if rewards:
            last.reward = rewards[-1] if self._config.step_rewards == "last" else sum(rewards)
        return last


class NativeDialect(Dialect):
    """Our own server, which also carries messages, tools, and the reward that is due when a limit is met."""

    async def step(self, connection: Connection, action: Action) -> Observation:
        data: Json = {"text": action.text}
        if action.tool_calls:
            data["tool_calls"] = [call._asdict() for call in action.tool_calls]
        return self.read(await _step(connection, data))

    async def finish(self, connection: Connection) -> Observation:
        return self.read(await _step(connection, {"type": "finish"}))

    def read(self, data: Json, *, at_reset: bool = False) -> Observation:
        observation = super().read(data, at_reset=at_reset)
        observation.content = observation.info.get("messages") or observation.content
        observation.tools = observation.info.get("tools")
        return observation


def choose_dialect(config: OpenEnvConfig, schema: Json | None) -> Dialect:
    if schema is None:
        return Dialect(config, config.action_field, config.observation_field)
    actions, observations = (_own_fields(schema[part]) for part in ("action", "observation"))
    for key, names, known in (
        ("action_field", [config.action_field], actions),
        ("observation_field", config.observation_field or [], observations),
    ):
        for name in filter(None, names):
            if known and name not in known:
                raise InputError(f"env.{key}: the server's schema has no '{name}'. {suggest(name, known)}")
    main: list[str] = [name for name in ("text", "observation") if name in observations] or list(observations)
    shown = config.observation_field or (main if len(main) == 1 else None)
    if not config.action_field and NATIVE_MARK in schema["action"]:
        return NativeDialect(config, "text", shown)
    if not config.action_field and (not actions or "tool_name" in actions or actions.keys() == {"type"}):
        return ToolDialect(config, None, shown)
    texts = [name for name, field in actions.items() if _takes_text(field)]
    needed = [name for name in schema["action"].get("required", []) if name in actions]
    candidates = (
        [config.action_field] if config.action_field else needed or (list(actions) if len(actions) == 1 else [])
    )
    if len(candidates) != 1:
        logger.info(f"Replies are sent as JSON objects with the fields {', '.join(actions)}.")
        return DescribedDialect(config, shown, actions)
    logger.info(f"Replies are sent as '{candidates[0]}'. The model sees {', '.join(shown or observations)}.")
    return Dialect(config, candidates[0], shown, candidates[0] in texts or not actions)


def _own_fields(schema: Json) -> Json:
    return {name: field for name, field in schema.get("properties", {}).items() if name not in _ENVELOPE | _FLAGS}


def _takes_text(field: Json) -> bool:
    return field.get("type") == "string" or any(map(_takes_text, field.get("anyOf", [])))


def _json_in(reply: str, as_object: bool) -> Any:
    """The reply's JSON value, or its text for the server to refuse in its own words."""
    start = re.search(r"\{" if as_object else r"\S", reply)
    try:
        value = json.JSONDecoder().raw_decode(reply, start.start() if start else 0)[0]
        encode(value)
    except (ValueError, TypeError, RecursionError):
        return reply.strip()
    return value


def _tool_result(fields: Json) -> str:
    if error := fields.get("error"):
        kind, message = (error.get("error_type"), error.get("message")) if isinstance(error, dict) else (None, error)
        if kind in _TOOL_FAULTS:
            raise EpisodeError(f"The tool {fields.get('tool_name')} failed on the server ({kind}): {message}")
        return f"Error: {message}"
    result = fields.get("result")
    blocks = result.get("content") if isinstance(result, dict) else None
    if isinstance(blocks, list):
        return "\n".join(str(block.get("text", "")) for block in blocks if isinstance(block, dict))
    return as_text(result)


async def _step(connection: Connection, action: Json) -> Json:
    return await connection.request({"type": "step", "data": action})
