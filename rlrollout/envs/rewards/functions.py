"""Calls users' reward functions as TRL does. This runs inside a worker process."""

import asyncio
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from rlrollout.envs.user_code import describe_in, import_target
from rlrollout.errors import InputError, RunError, suggest

KEY = "env.reward"
KEYWORDS = frozenset(
    {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "environments"}
)


@dataclass
class Scores:
    values: list[float | None] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    extra: dict[str, list[str]] = field(default_factory=dict)


def import_all(targets: list[str]) -> None:
    for target in targets:
        import_target(KEY, target)


def check_signature(target: str, columns: set[str], arguments: set[str]) -> None:
    parameters = inspect.signature(import_target(KEY, target)).parameters
    label, available = target.rpartition(":")[2], KEYWORDS | columns | arguments
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not variadic and parameter.default is parameter.empty and name not in available:
            raise InputError(
                f"{KEY}: {label} takes '{name}', which is not a column of the tasks. {suggest(name, available)}"
            )
    for name in arguments - _accepted(import_target(KEY, target), dict.fromkeys(arguments)).keys():
        raise InputError(f"{KEY}: {label} has no argument '{name}'. {suggest(name, parameters)}")


def call(target: str, keywords: dict[str, Any]) -> Scores:
    function, scores, count = import_target(KEY, target), Scores(), len(keywords["completions"])
    keywords |= {
        "log_metric": lambda name, value: scores.metrics.update({str(name): float(value)}),
        "log_extra": lambda column, values: scores.extra.update({str(column): list(map(str, values))}),
    }
    try:
        result = function(**_accepted(function, keywords))
        if inspect.isawaitable(result):
            result = _event_loop().run_until_complete(result)
    except (Exception, SystemExit) as error:
        raise RunError(f"it raised {describe_in(error, target.rpartition(':')[0])}") from None
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        raise RunError(f"it must return a list with one number or None for each completion, not {repr(values)[:60]}")
    scores.values = [_as_number(value) for value in values]
    scores.metrics = {name: value for name, value in scores.metrics.items() if math.isfinite(value)}
    return scores


def _as_number(value: Any) -> float | None:
    if value is not None and not hasattr(value, "__float__"):
        raise RunError(f"it must give each completion a number or None, not {repr(value)[:60]}")
    return None if value is None else float(value)


def _accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process, since a user's HTTP client stays tied to its first loop."""
    return asyncio.new_event_loop()
