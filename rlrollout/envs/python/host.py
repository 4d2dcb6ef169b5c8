"""Holds one instance of a user's class. This runs inside the slot's own process."""

import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from rlrollout.envs.python.results import as_reward, plain, read_reset, read_step
from rlrollout.envs.user_code import accepted, describe_in, import_target, parameters, required, settled
from rlrollout.errors import EpisodeError, InputError, suggest
from rlrollout.types import Action, Json, Observation, ToolCall

if TYPE_CHECKING:
    from rlrollout.envs.python.tools import Tools

KEY = "env.target"


class _Host:
    def __init__(self, target: str, arguments: Json, share_attributes: bool) -> None:
        self.file, self.share_attributes = target.rpartition(":")[0], share_attributes
        self.instance = settled(import_target(KEY, target)(**arguments))
        self.tools: Tools | None = None
        if not hasattr(self.instance, "step"):
            from rlrollout.envs.python import tools

            self.tools = tools.Tools(self.instance)


_host: _Host


def preload(target: str) -> None:
    if not hasattr(import_target(KEY, target), "step"):
        import rlrollout.envs.python.tools  # noqa: F401  (once, before the slots fork)


def build(target: str, arguments: Json, share_attributes: bool) -> None:
    global _host
    try:
        _host = _Host(target, arguments, share_attributes)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        file, _, name = target.rpartition(":")
        raise EpisodeError(f"{name}() raised {describe_in(error, file)}") from None


def check(columns: set[str], has_reward_functions: bool) -> None:
    instance, name = _host.instance, type(_host.instance).__name__
    if not callable(getattr(instance, "reset", None)):
        raise InputError(f"{KEY}: {name} has no method 'reset'.")
    for needed in required(instance.reset):
        if needed not in columns and not _takes_whole_task(instance.reset):
            raise InputError(
                f"{KEY}: {name}.reset takes '{needed}', which the tasks do not have. {suggest(needed, columns)}"
            )
    if "tier" in columns == {"seed", "tier", "prompt"} and not accepted(instance.reset, {"tier": 0, "task": 0}):
        raise InputError(f"{KEY}: the tasks have tiers, but {name}.reset does not take 'tier'.")
    if _host.tools is None:
        if len(required(instance.step)) > 1 or not parameters(instance.step):
            raise InputError(f"{KEY}: {name}.step must take one argument, the reply.")
    elif not _host.tools.schemas:
        raise InputError(f"{KEY}: {name} has neither a method 'step' nor public methods to offer as tools.")
    elif not hasattr(instance, "get_reward") and not has_reward_functions:
        raise InputError(
            f"{KEY}: {name} has no 'step', so its methods are tools. Give it get_reward(), or set env.reward."
        )


def reset(row: Json) -> Observation:
    method = _host.instance.reset
    keywords = accepted(method, row) | ({"task": row} if _takes_whole_task(method) and "task" not in row else {})
    # A group's members meet the same task even if it comes from the global generators, and then go their own ways.
    _seed_globals(row["seed"] % 2**32)
    with _blaming("reset"):
        observation = read_reset(settled(method(**keywords)))
    _seed_globals(None)
    observation.tools = _host.tools.schemas if _host.tools else None
    return observation


def step(text: str, calls: tuple[ToolCall, ...]) -> Observation:
    if _host.tools is None:
        with _blaming("step"):
            observation = read_step(settled(_host.instance.step(text)))
        return conclude(observation) if observation.done else observation
    if not calls:
        return finish()
    return Observation([{"role": "tool", "name": call.name, "content": _host.tools.call(call)} for call in calls])


def steps_are_async() -> bool:
    return inspect.iscoroutinefunction(getattr(_host.instance, "step", None))


async def step_in_loop(text: str) -> Observation:
    """For a caller that runs the event loop itself, and that calls `conclude` at the end."""
    with _blaming("step"):
        return read_step(await _host.instance.step(text))


def finish() -> Observation:
    return conclude(Observation(done=True, stopped=not hasattr(_host.instance, "get_reward")))


def solution() -> list[Action] | None:
    if not hasattr(_host.instance, "solution"):
        return None
    with _blaming("solution"):
        replies = settled(_host.instance.solution()) or []
        return [
            Action("", (ToolCall(each["name"], plain(each["arguments"])),))
            if isinstance(each, dict)
            else Action(str(each))
            for each in ([replies] if isinstance(replies, str) else replies)
        ] or None


def close() -> None:
    if hasattr(_host.instance, "close"):
        settled(_host.instance.close())


def conclude(observation: Observation) -> Observation:
    instance = _host.instance
    if hasattr(instance, "get_reward"):
        with _blaming("get_reward"):
            observation.bonus = as_reward(settled(instance.get_reward()))
    if _host.share_attributes:
        observation.attributes = {}
        for name in dir(instance):
            with suppress(Exception):  # a property may raise, and a value may refer to itself
                if not name.startswith("__") and not callable(value := getattr(instance, name)):
                    observation.attributes |= plain({name: value})
    return observation


def _takes_whole_task(method: Callable[..., Any]) -> bool:
    return "task" in parameters(method)


def _seed_globals(seed: int | None) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


@contextmanager
def _blaming(method: str) -> Iterator[None]:
    try:
        yield
    except EpisodeError:
        raise
    except (Exception, SystemExit) as error:
        raise EpisodeError(f"{method} raised {describe_in(error, _host.file)}") from None
