"""Calls users' reward functions as TRL does. This runs inside a worker process."""

import math
from dataclasses import dataclass, field
from typing import Any

from rlrollout.envs.user_code import accepted, describe_in, import_target, parameters, required, settled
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
    function = import_target(KEY, target)
    label, available = target.rpartition(":")[2], KEYWORDS | columns | arguments
    for name in required(function):
        if name not in available:
            raise InputError(
                f"{KEY}: {label} takes '{name}', which is not a column of the tasks. {suggest(name, available)}"
            )
    for name in arguments - accepted(function, dict.fromkeys(arguments)).keys():
        raise InputError(f"{KEY}: {label} has no argument '{name}'. {suggest(name, parameters(function))}")


def call(target: str, keywords: dict[str, Any]) -> Scores:
    function, scores, count = import_target(KEY, target), Scores(), len(keywords["completions"])
    keywords |= {
        "log_metric": lambda name, value: scores.metrics.update({str(name): float(value)}),
        "log_extra": lambda column, values: scores.extra.update({str(column): list(map(str, values))}),
    }
    try:
        result = settled(function(**accepted(function, keywords)))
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
