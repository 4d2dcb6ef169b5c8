"""Chat transcripts for a warm start, from a file."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrollout.config.environments import EnvConfig
from rlrollout.envs.task_files import read_rows
from rlrollout.envs.tasks import checked_messages, prompt_key
from rlrollout.errors import InputError
from rlrollout.types import Action, Json, Message, Task, ToolCall, as_messages, with_system

logger = logging.getLogger(__name__)


@dataclass
class Transcript:
    place: str
    turns: list[tuple[list[Message], Action]]  # what came before each reply, and the reply
    tools: list[Json] | None

    @property
    def key(self) -> str:
        return prompt_key(Task(self.place, self.turns[0][0]))


def read_transcripts(path: str, config: EnvConfig, held_out: list[Task]) -> list[Transcript]:
    transcripts = [_transcript(place, row, config.system) for place, row in read_rows("warm_start.path", Path(path))]
    reserved = {prompt_key(Task(task.id, task.prompt)) for task in held_out if task.prompt}
    kept = [transcript for transcript in transcripts if transcript.key not in reserved]
    if not kept:
        raise InputError(f"warm_start.path: '{path}' holds no transcripts, or only those of held-out tasks.")
    if len(kept) < len(transcripts):
        logger.warning(f"{len(transcripts) - len(kept)} transcripts have held-out prompts, and are left out.")
    return kept


def _transcript(place: str, row: Any, system: str | None) -> Transcript:
    row = {str(name).strip().lower(): value for name, value in row.items()} if isinstance(row, dict) else {}
    reply = next((row[name] for name in ("completion", "answer") if row.get(name) not in (None, "")), None)
    if isinstance(row.get("messages"), list):
        messages = checked_messages(place, row["messages"])
    elif row.get("prompt") and reply is not None:
        text = json.dumps(reply, ensure_ascii=False) if isinstance(reply, dict) else str(reply)
        replies = (
            checked_messages(place, reply) if isinstance(reply, list) else [{"role": "assistant", "content": text}]
        )
        messages = as_messages(checked_messages(place, row["prompt"])) + as_messages(replies)
    else:
        raise InputError(f"{place}: a transcript has 'messages', or 'prompt' and 'completion'.")
    turns: list[tuple[list[Message], Action]] = []
    before: list[Message] = []
    for message in with_system(as_messages(messages), row.get("system") or system):
        if message["role"] != "assistant":
            before.append(message)
        elif not before:
            raise InputError(f"{place}: each of the assistant's messages must follow another role's.")
        else:
            calls = tuple(_tool_call(place, call) for call in message.get("tool_calls") or ())
            turns.append((before, Action(message.get("content") or "", calls)))
            before = []
    if not turns:
        raise InputError(f"{place}: it has no message from the assistant to learn from.")
    return Transcript(place, turns, row.get("tools"))


def _tool_call(place: str, call: Any) -> ToolCall:
    try:
        function = call.get("function", call)
        arguments = function["arguments"]
        return ToolCall(function["name"], dict(json.loads(arguments) if isinstance(arguments, str) else arguments))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"{place}: a tool call needs a 'name', and 'arguments' as a JSON object.") from None
