"""Makes and scores reasoning-gym's tasks. This runs inside a worker process."""

import dataclasses
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from json import dumps, loads
from typing import Any

from reasoning_gym import factory

from rlrollout.errors import InputError, RunError, describe, suggest

_LEVEL_SEEDS = 10_000_000  # an item comes from seed + index, so levels must lie further apart than their size
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)

_trusted: list[str] = []  # while a reply is scored: the text that may be run
_compiled: list[str] = []  # and what was compiled meanwhile
_refused: list[str] = []


def rows(name: str, levels: list[int] | None, count: int, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    if name not in factory.DATASETS:
        raise InputError(f"env.name: reasoning-gym has no '{name}'. {suggest(name, factory.DATASETS)}")
    attributes = factory.create_curriculum(name).attributes.values() if factory.has_curriculum(name) else ()
    available = max((len(attribute.levels) for attribute in attributes), default=1)
    if levels and max(levels) >= available:
        raise InputError(f"env.levels: {name} has the levels 0 to {available - 1}.")
    settings = {field.name for field in dataclasses.fields(factory.DATASETS[name][1])} - {"seed", "size"}
    for key in arguments.keys() - settings:
        raise InputError(f"env.args: {name} has no setting '{key}'. {suggest(key, settings)}")
    made = []
    for level in levels or range(available):
        try:
            dataset = _dataset(name, level, dumps(arguments))
            entries = [dataset[index] for index in range(count)]
        except Exception as error:
            raise InputError(f"env: reasoning-gym cannot make level {level} of {name}. {describe(error)}") from None
        made += [
            {"prompt": entry["question"], "answer": entry["answer"], "tier": level, "item": index}
            for index, entry in enumerate(entries)
        ]
    return made


def reasoning_gym(
    completions: list[str], prompts: list[str], tier: list[int], item: list[int], name: str, settings: dict[str, Any]
) -> list[float]:
    dataset = _dataset(name, tier[0], dumps(settings))
    entry = dataset[item[0]]
    if entry["question"] != prompts[0]:
        raise RunError(f"{name} does not make the same task twice from one seed")
    dataset.score_answer(entry["answer"], entry)  # whatever the scorer imports, it imports now
    with _refusing_to_run_replies(repr(entry)):
        return [dataset.score_answer([text, *_TAGGED.findall(text)][-1].strip(), entry) for text in completions]


@cache
def _dataset(name: str, level: int, arguments: str) -> Any:
    dataset, settings = factory.DATASETS[name]
    fixed = {"seed": 1 + level * _LEVEL_SEEDS, "size": _LEVEL_SEEDS}
    if factory.has_curriculum(name):
        curriculum = factory.create_curriculum(name)
        curriculum.set_global_level(level)
        fixed = vars(curriculum.generate_configuration(fixed))
    return dataset(config=settings(**fixed | loads(arguments)))


@contextmanager
def _refusing_to_run_replies(trusted: str) -> Iterator[None]:
    """For a scorer that is not yet on the list of those that call `eval`. They swallow errors, so it is noted too."""
    _install_guard()
    _trusted.append(trusted)
    try:
        yield
    finally:
        refused = bool(_refused)
        for record in (_trusted, _compiled, _refused):
            record.clear()
    if refused:
        raise RunError("its scorer tried to run the model's text as code")


@cache
def _install_guard() -> None:
    def guard(event: str, details: tuple[Any, ...]) -> None:
        if not _trusted:
            return
        if event == "compile":
            source = details[0]
            _compiled.append(source.decode(errors="replace") if isinstance(source, bytes) else str(source))
        elif event == "exec" and details[0].co_filename == "<string>" and "".join(_compiled[-1:]) not in _trusted[0]:
            _refused.append(event)
            raise PermissionError

    sys.addaudithook(guard)
