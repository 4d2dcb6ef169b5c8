"""Refuses, before a run starts, the prompts that its model cannot take."""

from rlrollout.errors import InputError
from rlrollout.model.chat import Chat
from rlrollout.types import Task

_TEMPLATE_ALLOWANCE = 1024  # tokens that a chat template may add to a prompt
_MAX_MEASURED_PROMPTS = 2000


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
    for task in (task for task in tasks if task.prompt):
        messages = task.messages
        patterns.setdefault(tuple(message["role"] for message in messages), task)
        size = sum(len(str(message.get("content")).encode(errors="replace")) for message in messages)
        if size + _TEMPLATE_ALLOWANCE >= chat.context_limit:
            long.append((size, task))
    long.sort(key=lambda entry: -entry[0])
    for task in [*patterns.values(), *(task for _, task in long[:_MAX_MEASURED_PROMPTS])]:
        encode_task(chat, task)
