"""Rows become checked tasks, and tasks are split into training and held-out sets."""

import hashlib
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrollout.config.schema import DatasetConfig
from rlrollout.envs.task_files import read_rows
from rlrollout.errors import InputError, nearest, suggest
from rlrollout.types import Message, Task

logger = logging.getLogger(__name__)

_KNOWN_COLUMNS = {"prompt", "system", "answer", "tier"}
_ROLES = ("system", "user", "assistant", "tool")


@dataclass
class TaskSets:
    train: list[Task]
    held_out: list[Task]

    def fingerprint(self) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for task in self.train:
            digest.update(repr((task.prompt, task.system, sorted(task.columns.items()))).encode())
        return digest.hexdigest()


def make_task(place: str, row: Any, system: str | None = None) -> Task:
    if not isinstance(row, Mapping):
        raise InputError(f'{place}: expected an object such as {{"prompt": "..."}}, not {type(row).__name__}.')
    columns = {_column_name(name): value for name, value in row.items()}
    if "prompt" not in columns:
        match = nearest("prompt", columns)
        hint = f"Is '{match}' meant to be it?" if match else f"It has: {', '.join(columns)}."
        raise InputError(f"{place}: there is no 'prompt'. {hint}")
    if not isinstance(columns.get("system"), str | None):
        raise InputError(f"{place}: 'system' must be text.")
    return Task(place, _checked_prompt(place, columns.pop("prompt")), columns.get("system") or system, columns)


def _column_name(given: object) -> str:
    name = str(given).strip()
    return name.lower() if name.lower() in _KNOWN_COLUMNS else name


def _checked_prompt(place: str, prompt: Any) -> str | list[Message]:
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise InputError(f"{place}: 'prompt' is empty.")
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
        raise InputError(f"{place}: 'prompt' must be text, or a list of messages with 'role' and 'content'.")
    for number, message in enumerate(prompt, 1):
        role = str(message.get("role"))
        if role not in _ROLES:
            raise InputError(f"{place}: message {number} has the role '{role}'. {suggest(role, _ROLES)}")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise InputError(f"{place}: message {number} needs text under 'content'.")
    return prompt


def read_tasks(key: str, path: str, system: str | None) -> list[Task]:
    tasks = [make_task(place, row, system) for place, row in read_rows(key, Path(path))]
    if not tasks:
        raise InputError(f"{key}: '{path}' holds no tasks.")
    return tasks


def prompt_key(task: Task) -> str:
    """The same for prompts that differ only in case, spacing or system message."""
    text = " ".join(str(message.get("content")) for message in task.messages if message["role"] != "system")
    return hashlib.blake2b(" ".join(text.casefold().split()).encode(errors="replace"), digest_size=8).hexdigest()


def load_task_sets(config: DatasetConfig, hold_out: bool) -> TaskSets:
    tasks = read_tasks("env.path", config.path, config.system)
    if config.eval_path:
        held_out = sorted(read_tasks("env.eval_path", config.eval_path, config.system), key=prompt_key)
        if hold_out and (shared := _count_shared(held_out, tasks)):
            logger.warning(f"{shared} tasks of env.eval_path are in env.path too, so their scores are not held out.")
        return TaskSets(tasks, held_out if hold_out else [])
    return split(tasks, config.holdout) if hold_out else TaskSets(tasks, [])


def _count_shared(tasks: Iterable[Task], others: Iterable[Task]) -> int:
    keys = set(map(prompt_key, others))
    return sum(prompt_key(task) in keys for task in tasks)


def split(tasks: list[Task], share: float) -> TaskSets:
    """Goes by a hash of the prompt, so neither the seed nor the order of the rows matters."""
    keys = [prompt_key(task) for task in tasks]
    distinct = sorted(set(keys))
    if len(distinct) < 2:
        raise InputError(
            "env.path has one distinct prompt, so none can be held out. "
            "Add tasks, set env.eval_path, or set eval.tasks=0."
        )
    first_trained = distinct[min(len(distinct) - 1, max(1, round(share * len(distinct))))]
    held_out = sorted((key, index) for index, key in enumerate(keys) if key < first_trained)
    train = [task for task, key in zip(tasks, keys, strict=True) if key >= first_trained]
    return TaskSets(train, [tasks[index] for _, index in held_out])
