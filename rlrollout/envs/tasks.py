"""Rows become checked tasks, and tasks are split into training and held-out sets."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

from rlrollout.config.environments import EnvConfig, InteractiveConfig, SeededConfig
from rlrollout.envs.task_files import prompt_hint, read_rows
from rlrollout.errors import InputError, suggest
from rlrollout.types import HELD_OUT_SEEDS, Message, Task

logger = logging.getLogger(__name__)

_KNOWN_COLUMNS = {"prompt", "system", "answer", "tier", "skill", "seed"}
_ROLES = ("system", "user", "assistant", "tool")


@dataclass
class TaskSets:
    train: list[Task]
    held_out: list[Task]

    @cached_property
    def _by_tier(self) -> dict[tuple[bool, str | None], list[Task]]:
        lists: dict[tuple[bool, str | None], list[Task]] = defaultdict(list)
        lists[False, None], lists[True, None] = self.train, self.held_out
        for held_out in (False, True):
            for task in lists[held_out, None]:
                if task.tier:
                    lists[held_out, task.tier].append(task)
        return lists

    def pick(self, seed: int, tier: object) -> Task:
        held_out = seed >= HELD_OUT_SEEDS
        tasks = self._by_tier.get((held_out, None if tier is None else str(tier)))
        if not tasks:
            kind = "held-out" if held_out else "training"
            raise InputError(f"The server has no {kind} task" + ("." if tier is None else f" of tier {tier!r}."))
        return tasks[seed % HELD_OUT_SEEDS % len(tasks)]

    def held_out_counts(self) -> dict[str, int]:
        """By tier, and under "" for all of them."""
        return {tier or "": len(tasks) for (held_out, tier), tasks in self._by_tier.items() if held_out}

    def drop_repeats(self, counts: Mapping[str, int]) -> None:
        """Of held-out seeds for which a server with these `held_out_counts` would pick the same task."""
        distinct: dict[object, Task] = {}
        for task in self.held_out:
            seed = task.columns["seed"]
            by_seed = not task.prompt and task.columns.keys() <= {"seed", "tier"} and seed >= HELD_OUT_SEEDS
            count = counts.get(task.tier or "") if by_seed else None
            distinct.setdefault((task.tier, seed % HELD_OUT_SEEDS % count) if count else id(task), task)
        self.held_out = list(distinct.values())

    def fingerprint(self) -> str:
        hasher = hashlib.blake2b(digest_size=16)
        for task in self.train:
            hasher.update(repr((task.prompt, task.system, sorted(task.columns.items()))).encode())
        return hasher.hexdigest()


def make_task(place: str, row: Any, config: EnvConfig) -> Task:
    if not isinstance(row, Mapping):
        raise InputError(f'{place}: expected an object such as {{"prompt": "..."}}, not {type(row).__name__}.')
    columns = {_column_name(name): value for name, value in row.items()}
    if config.columns:
        columns = _renamed(columns, config.columns)
    interactive = isinstance(config, InteractiveConfig)
    if "prompt" not in columns and not interactive:
        wanted = config.columns.get("prompt", "prompt")
        hint = prompt_hint(wanted, columns) or f"It has: {', '.join(columns)}."
        raise InputError(f"{place}: there is no '{wanted}'. {hint}")
    if not isinstance(columns.get("system"), str | None):
        raise InputError(f"{place}: 'system' must be text.")
    prompt = columns.pop("prompt", None)
    if interactive:
        columns["seed"] = _checked_seed(place, columns, prompt)
    prompt = "" if interactive and not prompt else checked_messages(place, prompt)
    return Task(place, prompt, columns.get("system") or config.system, columns, interactive)


def _renamed(columns: dict[str, Any], sources: dict[str, str]) -> dict[str, Any]:
    """A mapped conversation that ends with the assistant's reply gives that as its answer, and must not show it."""
    by_lower = {name.lower(): name for name in columns}
    found = {new: by_lower[old.lower()] for new, old in sources.items() if old.lower() in by_lower}
    renamed = {name: value for name, value in columns.items() if name not in found.values()}
    renamed |= {new: columns[old] for new, old in found.items()}
    match renamed.get("prompt"):
        case [_, *_, {"role": "assistant"} as reply] if found.get("prompt", "prompt") != "prompt":
            return {"answer": reply.get("content")} | renamed | {"prompt": renamed["prompt"][:-1]}
    return renamed


def _checked_seed(place: str, columns: dict[str, Any], prompt: Any) -> int:
    """A row's own, or else one that follows from the row, so that equal rows are the same task."""
    seed = columns.get("seed")
    if seed is None or seed == "":
        return int(digest(repr((prompt, sorted(columns.items())))), 16) % HELD_OUT_SEEDS
    if not str(seed).strip().isdecimal():
        raise InputError(f"{place}: 'seed' must be a whole number of 0 or more, not {seed!r}.")
    return int(seed)


def _column_name(given: object) -> str:
    name = str(given).strip()
    return name.lower() if name.lower() in _KNOWN_COLUMNS else name


def checked_messages(place: str, prompt: Any) -> str | list[Message]:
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


def read_tasks(key: str, path: str, config: EnvConfig) -> list[Task]:
    rows = read_rows(
        key,
        Path(path),
        needs_prompt=not isinstance(config, InteractiveConfig),
        prompt=config.columns.get("prompt", "prompt"),
    )
    tasks, missing = [], {name.lower(): name for name in config.columns.values()}
    for place, row in rows:
        tasks.append(make_task(place, row, config))
        for name in row if missing else ():
            missing.pop(str(name).strip().lower(), None)
    if not tasks:
        raise InputError(f"{key}: '{path}' holds no tasks.")
    for name in missing.values():
        raise InputError(f"env.columns: {Path(path).name} has no column '{name}'. {suggest(name, map(str, row))}")
    return tasks


def seed_tasks(config: SeededConfig, first_seed: int, count: int) -> list[Task]:
    """The tiers take turns, so that any first few tasks cover them evenly."""
    tiers = [{"tier": tier} for tier in config.tiers] if config.tiers else [{}]
    return [
        Task(f"seed {seed}", "", config.system, {"seed": seed, **tier}, True)
        for seed, tier in zip(range(first_seed, first_seed + max(count, len(tiers))), cycle(tiers))
    ]


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def prompt_key(task: Task) -> str:
    """The same for prompts that differ only in case, spacing or system message.

    An interactive task is more than its prompt, which many may share, so its seed counts too.
    """
    prompt = task.prompt
    if not isinstance(prompt, str):
        prompt = " ".join(str(message.get("content")) for message in prompt if message["role"] != "system")
    text = " ".join(prompt.casefold().split())
    return digest(f"{text} {task.columns['seed']} {task.tier}" if task.interactive else text)


def load_task_sets(config: EnvConfig, eval_tasks: int) -> TaskSets:
    if config.path:
        tasks = read_tasks("env.path", config.path, config)
    else:
        assert isinstance(config, SeededConfig)
        tasks = seed_tasks(config, 0, config.seeds)
    if config.eval_path:
        held_out = sorted(read_tasks("env.eval_path", config.eval_path, config), key=prompt_key)
        return TaskSets(tasks, _without_trained(held_out, tasks) if eval_tasks else [])
    if not eval_tasks:
        return TaskSets(tasks, [])
    if config.tasks_are_seeds:
        assert isinstance(config, SeededConfig)
        return TaskSets(tasks, seed_tasks(config, HELD_OUT_SEEDS, eval_tasks))
    return split(tasks, config.holdout)


def _without_trained(held_out: list[Task], train: list[Task]) -> list[Task]:
    """Where all are training tasks, the user means to score those."""
    keys = set(map(prompt_key, train))
    unseen = [task for task in held_out if prompt_key(task) not in keys]
    if shared := len(held_out) - len(unseen):
        fate = "so evals leave them out" if unseen else "so their scores are not held out"
        logger.warning(f"{shared} tasks of env.eval_path are in env.path too, {fate}.")
    return unseen or held_out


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
