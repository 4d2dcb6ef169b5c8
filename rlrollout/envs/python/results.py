"""Reads what a user's `reset` and `step` return."""

import json
from collections.abc import Mapping
from typing import Any

from rlrollout.errors import EpisodeError, suggest
from rlrollout.types import Json, Message, Observation

_FIELDS = ("observation", "reward", "done", "success", "truncated", "info")
_STEP_FORM = "return (observation, reward, done), optionally with a dict such as {'success': True}"


def read_reset(result: Any) -> Observation:
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        result = result[0]
    elif isinstance(result, Mapping) and "observation" in result:
        result = result["observation"]
    return Observation(as_content(getattr(result, "observation", result)))


def read_step(result: Any) -> Observation:
    info: Any = {}
    if isinstance(result, tuple | list) and 3 <= len(result) <= 5:
        content, reward, done, *rest = result
        info = rest.pop() if rest and isinstance(rest[-1], Mapping | None) else {}
        if len(rest) != (len(result) == 5):
            raise EpisodeError(f"step must {_STEP_FORM}, not {repr(result)[:80]}")
        fields = {"truncated": any(rest)}
    elif isinstance(result, Mapping) or hasattr(result, "done"):
        fields = (
            {**result}
            if isinstance(result, Mapping)
            else {k: getattr(result, k) for k in _FIELDS if hasattr(result, k)}
        )
        for name in fields.keys() - _FIELDS:
            raise EpisodeError(f"step returned the unknown key '{name}'. {suggest(str(name), _FIELDS)}")
        content, reward, done, info = (fields.get(name) for name in ("observation", "reward", "done", "info"))
    else:
        raise EpisodeError(f"step must {_STEP_FORM}, not {repr(result)[:80]}")
    if isinstance(done, str) or done not in (None, True, False):
        raise EpisodeError(f"step must {_STEP_FORM}, but its 'done' is {repr(done)[:60]}")
    info = plain(dict(info)) if info else {}
    success = fields.get("success", info.pop("success", None))
    truncated = bool(fields.get("truncated") or info.pop("truncated", False))
    return Observation(
        as_content(content),
        as_reward(reward),
        bool(done) or truncated,
        None if success is None else bool(success),
        truncated,
        info=info,
    )


def as_reward(value: Any) -> float | None:
    if value is not None and not hasattr(value, "__float__"):
        raise EpisodeError(f"a reward must be a number or None, not {repr(value)[:60]}")
    return None if value is None else float(value)


def as_content(value: Any) -> str | list[Message]:
    if isinstance(value, list) and value and all(isinstance(each, Mapping) and "role" in each for each in value):
        return [{**plain(dict(each)), "content": as_text(each.get("content"))} for each in value]
    return as_text(value)


def as_text(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=_simplified)
    return "" if value is None else str(value)


def plain(values: Json) -> Json:
    """Without the user's own classes, which no other process can import."""
    return dict(json.loads(json.dumps(values, default=_simplified, skipkeys=True)))


def _simplified(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
