"""Tool calls in a model's own format, which is learned from how its chat template writes one."""

import json
import os
import re
from collections.abc import Callable
from itertools import groupby
from typing import Any

from rlrollout.errors import InputError
from rlrollout.types import Json, Message, ToolCall

Render = Callable[[list[Message], list[Json] | None], str]

_CALL_ID = "call00000"  # some templates insist on nine letters or digits
_PROBE = ToolCall("probe_tool", {"probe_key": "probe_value"})
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": _PROBE.name, "description": "A probe.", "parameters": _PARAMETERS}}
]
_QUESTION = {"role": "user", "content": "?"}
_THOUGHT = re.compile(r"\A.*</think>|<think>.*\Z", re.DOTALL)
_XML_CALL = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_OBJECT_START = re.compile(r'\{\s*"')
_ATTEMPT = re.compile(r'<tool_call>|<function=|\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:arguments|parameters)"')


def describe_tools(messages: list[Message], tools: list[Json]) -> list[Message]:
    """For a template that has no place for tools."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = (
        f"You can use these tools:\n{listing}\n"
        'To use one, reply <tool_call>{"name": "...", "arguments": {...}}</tool_call>'
    )
    first, *rest = messages
    content = f"{first['content']}\n\n{text}" if first["role"] == "system" else f"{text}\n\n{first['content']}"
    return [{**first, "content": content}, *rest]


def read_calls(reply: str, tools: list[Json]) -> tuple[ToolCall, ...] | None:
    """The calls outside the reply's reasoning. None means that one was begun and cannot be read."""
    text = _THOUGHT.sub("", reply)
    calls = [_xml_call(match, tools) for match in _XML_CALL.finditer(text)] or _json_calls(text)
    return tuple(calls) if calls or not _ATTEMPT.search(text) else None


def _json_calls(text: str) -> list[ToolCall]:
    calls, position = [], 0
    while start := _OBJECT_START.search(text, position):
        try:
            value, position = json.JSONDecoder().raw_decode(text, start.start())
            arguments = value.get("arguments", value.get("parameters"))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # no NaN, and no half of a character
        except (ValueError, RecursionError):
            position = start.end()
            continue
        if isinstance(value.get("name"), str) and (
            isinstance(arguments, dict) or (len(value) == 1 and "<tool_call>" in text)
        ):
            calls.append(ToolCall(value["name"], arguments or {}))
    return calls


def _xml_call(match: re.Match[str], tools: list[Json]) -> ToolCall:
    function: Json = next((tool["function"] for tool in tools if tool["function"]["name"] == match[1]), {})
    schemas = (function.get("parameters") or {}).get("properties", {})

    def typed(name: str, text: str) -> Any:
        try:
            return text if schemas.get(name, {}).get("type", "string") == "string" else json.loads(text)
        except (ValueError, RecursionError):
            return text

    return ToolCall(match[1], {name: typed(name, text) for name, text in _XML_ARGUMENT.findall(match[2])})


class ToolFormat:
    def __init__(self, render: Render | None) -> None:
        self._render = render
        self.native = render is not None and _PROBE.name in render([_QUESTION], _PROBE_TOOLS)
        self._writes_calls = self.native and _PROBE.name in self._written(_PROBE)
        if self._writes_calls and read_calls(self.write(_PROBE), _PROBE_TOOLS) != (_PROBE,):
            raise InputError(f"the model writes tool calls in a form that is not supported: {self.write(_PROBE)!r}")

    def write(self, call: ToolCall) -> str:
        if self._writes_calls:
            return self._written(call)
        return f"<tool_call>{json.dumps(call._asdict(), ensure_ascii=False)}</tool_call>"

    def results(self, messages: list[Message]) -> list[Message]:
        if self.native:
            return [{"tool_call_id": _CALL_ID, **each} if each["role"] == "tool" else each for each in messages]
        text = "\n".join(f"<tool_response>{message['content']}</tool_response>" for message in messages)
        return [{"role": "user", "content": text}]

    def history(self, messages: list[Message]) -> list[Message]:
        """Earlier calls and results, as plain messages where the template has no place for them."""
        plain: list[Message] = []
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            own = list(run)
            plain += self.results(own) if are_results else map(self._with_calls_written, own)
        return plain

    def _with_calls_written(self, message: Message) -> Message:
        if self._writes_calls:
            return message
        calls = (self.write(ToolCall(**call["function"])) for call in message.get("tool_calls", ()))
        return {"role": message["role"], "content": message["content"] + "".join(calls)}

    def _written(self, call: ToolCall) -> str:
        """Where a conversation with the call differs from one with a plain reply."""
        assert self._render
        entry = {"id": _CALL_ID, "type": "function", "function": call._asdict()}
        replies: list[Message] = [{"content": "", "tool_calls": [entry]}, {"content": "\ufdd0"}]
        called, plain = (self._render([_QUESTION, {"role": "assistant", **each}, _QUESTION], None) for each in replies)
        before, _, after = plain.partition("\ufdd0")
        start = len(os.path.commonprefix([before, called]))  # noqa: RUF071
        return called[start:].removesuffix(after).strip()
