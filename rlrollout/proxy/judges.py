"""What a judge gives, and the judge that is a user's function."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlrollout.config.environments import ProxyConfig
from rlrollout.envs.user_code import accepted, describe_in, import_target, required, settled
from rlrollout.envs.workers.pool import WorkerPool
from rlrollout.errors import InputError, RunError
from rlrollout.types import Message

_KEY = "env.judge"
_KEYWORDS = ("messages", "reply", "next_state")


@dataclass
class Verdict:
    score: float | None = None
    hint: str | None = None
    votes: list[int | None] | None = None


class Judge(ABC):
    @abstractmethod
    async def judge(self, messages: list[Message], reply: str, next_state: Message) -> Verdict:
        """Raises `RunError` if it cannot tell."""

    async def close(self) -> None:
        return None


class FunctionJudge(Judge):
    def __init__(self, config: ProxyConfig) -> None:
        assert config.judge_function
        self._target, self._seconds = config.judge_function, config.judge_timeout
        self._pool = WorkerPool(config.judge_workers, partial(_check, self._target))

    async def check(self) -> None:
        try:
            await self._pool.call(self._seconds, _check, self._target)
        except RunError as error:
            raise InputError(f"{_KEY}: cannot load it: {error}.") from None

    async def judge(self, messages: list[Message], reply: str, next_state: Message) -> Verdict:
        try:
            return await self._pool.call(self._seconds, _call, self._target, messages, reply, next_state)
        except TimeoutError:
            raise RunError(f"it took more than env.judge_timeout, {self._seconds:g} s") from None

    async def close(self) -> None:
        await self._pool.close()


def _check(target: str) -> None:
    for name in required(import_target(_KEY, target)):
        if name not in _KEYWORDS:
            raise InputError(f"{_KEY}: the function takes '{name}', but is given only {', '.join(_KEYWORDS)}.")


def _call(target: str, *values: Any) -> Verdict:
    function = import_target(_KEY, target)
    try:
        result = settled(function(**accepted(function, dict(zip(_KEYWORDS, values, strict=True)))))
    except (Exception, SystemExit) as error:
        raise RunError(f"it raised {describe_in(error, target.rpartition(':')[0])}") from None
    score, hint = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    is_number = hasattr(score, "__float__") and math.isfinite(score)
    if not (is_number or score is None) or not isinstance(hint, str | None):
        raise RunError(f"it must return a finite score, (score, hint) or None, not {repr(result)[:60]}")
    return Verdict(float(score) if is_number else None, (hint or "").strip() or None)
