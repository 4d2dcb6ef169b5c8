"""The built-in rewards by name, and what each needs from a config and a task."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rlrollout.config.environments import RewardConfig
from rlrollout.envs.rewards import text
from rlrollout.errors import InputError, nearest, suggest
from rlrollout.types import Task

TOKEN_MATCH = "token_match"

_TEXT_REWARDS: dict[str, Callable[..., float]] = {
    function.__name__: function
    for function in (text.exact_match, text.number, text.regex, text.json_fields, text.similarity)
}
_ANSWER_READERS: dict[str, Callable[[Any], object]] = {
    "number": text.expected_number,
    "json_fields": text.expected_record,
}


class BuiltinReward:
    def __init__(self, config: RewardConfig) -> None:
        self.name = config.name
        if self.name not in (*_TEXT_REWARDS, TOKEN_MATCH):
            hint = suggest(self.name, [*_TEXT_REWARDS, TOKEN_MATCH])
            raise InputError(f"env.reward: '{self.name}' is neither a built-in nor file.py:function. {hint}")
        self._arguments = self._checked_arguments(config.args)
        self._needs_answer = self.name != "regex" or "answer" in self._pattern().groupindex

    def __call__(self, completions: list[Any], answer: list[Any] | None = None, **_: Any) -> list[float | None]:
        replies = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
        return [
            _TEXT_REWARDS[self.name](reply, expected, **self._arguments)
            if text.alternatives(expected) or not self._needs_answer
            else None
            for reply, expected in zip(replies, answer or [None] * len(replies), strict=True)
        ]

    def check_task(self, task: Task, *, answer_required: bool) -> None:
        answers = text.alternatives(task.columns.get("answer"))
        if self._needs_answer and answer_required and not answers:
            match = nearest("answer", task.columns.keys() - {"answer"})
            hint = f" Is '{match}' meant to be it?" if match else ""
            raise InputError(f"{task.id}: there is no 'answer', which the reward {self.name} needs.{hint}")
        if read := _ANSWER_READERS.get(self.name):
            try:
                for answer in answers:
                    read(answer)
            except ValueError as error:
                raise InputError(f"{task.id}: {error}.") from None

    def _checked_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        function = _TEXT_REWARDS.get(self.name)
        options = dict(list(inspect.signature(function).parameters.items())[2:]) if function else {}
        for name in given.keys() - options.keys():
            raise InputError(f"env.reward: {self.name} has no argument '{name}'. {suggest(name, options)}")
        checked = {}
        for name, option in options.items():
            if name not in given and option.default is option.empty:
                raise InputError(f"env.reward: write {self.name} as {{name: {self.name}, args: {{{name}: ...}}}}.")
            try:
                checked[name] = TypeAdapter(option.annotation).validate_python(given.get(name, option.default))
            except ValidationError as error:
                raise InputError(f"env.reward: {self.name}'s '{name}': {error.errors()[0]['msg']}.") from None
        return checked

    def _pattern(self) -> re.Pattern[str]:
        try:
            return re.compile(self._arguments["pattern"])
        except re.error as error:
            raise InputError(f"env.reward: the regex pattern is not valid: {error}.") from None
