"""Serves one client from the process that holds its Python environment, so that a step passes through no other."""

import socket
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator
from dataclasses import dataclass
from typing import Any

from rlrollout.config.environments import PythonConfig
from rlrollout.envs.openenv.line import Line
from rlrollout.envs.openenv.session import Session
from rlrollout.envs.play import Play
from rlrollout.envs.python import host
from rlrollout.envs.slots import Slot
from rlrollout.envs.user_code import settled
from rlrollout.envs.workers.main import inherited
from rlrollout.errors import RlrolloutError
from rlrollout.types import Action, Episode, Json, Observation, Task


@dataclass
class Question:
    """A call of the server's referee. Awaiting it hands it to the server's process."""

    method: str
    arguments: tuple[Any, ...]

    def __await__(self) -> Generator["Question", Any, Any]:
        return (yield self)


@dataclass
class _Switch:
    """Awaiting it runs `work` in the event loop, or with no work leaves the loop, as synchronous code expects."""

    work: Awaitable[Any] | None

    def __await__(self) -> Generator["_Switch", Any, Any]:
        return (yield self)


Pause = Question | _Switch


class _DistantReferee:
    async def task_for(self, request: Json) -> Task:
        task: Task = await Question("task_for", (request,))
        return task

    async def score(self, task: Task, episode: Episode, play: Play) -> Episode:
        scored: Episode = await Question("score", (task, episode, play))
        return scored


class _OwnSlot(Slot):
    def __init__(self, config: PythonConfig) -> None:
        self._config, self._sound, self._async_steps = config, False, False

    async def reset(self, task: Task) -> Observation:
        if not self._sound:
            await self._call(host.build, self._config.target, self._config.args, bool(self._config.reward))
        self._async_steps = host.steps_are_async()
        return await self._call(host.reset, {"prompt": task.prompt, **task.columns})

    async def step(self, action: Action) -> Observation:
        if not self._async_steps:
            return await self._call(host.step, *action)
        self._sound = False
        observation: Observation = await _Switch(host.step_in_loop(action.text))
        self._sound = True
        return await self._call(host.conclude, observation) if observation.done else observation

    async def finish(self) -> Observation:
        return await self._call(host.finish)

    async def _call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        await _Switch(None)
        self._sound = False
        result = function(*arguments)
        self._sound = True
        return result


_line: Line
_talk: Coroutine[Pause, Any, None]


def begin(config: PythonConfig, max_turns: int, sessions: int) -> Question | None:
    """Serves until there is a question for the referee, or the client has gone."""
    global _line, _talk
    _line = Line(socket.socket(fileno=inherited[0]), config.step_timeout, sessions)
    _talk = _converse(Session(_DistantReferee(), _OwnSlot(config), max_turns, config.step_rewards == "last"))
    return resume(None)


def resume(answer: object) -> Question | None:
    _line.busy_since, _line.asking = _line.busy_since and time.monotonic(), False
    pause = _advance(answer)
    while isinstance(pause, _Switch):
        pause = settled(_stay_in_loop(pause)) if pause.work else _advance(None)
    _line.asking = True
    if pause is None:
        _line.busy_since = None
    return pause


async def _stay_in_loop(pause: Pause | None) -> Pause | None:
    """Starting the event loop costs more than a quick step, so it keeps running from one step to the next."""
    while isinstance(pause, _Switch) and pause.work:
        try:
            answer: object = await pause.work
        except RlrolloutError as error:
            answer = error
        pause = _advance(answer)
    return pause


def _advance(answer: object) -> Pause | None:
    try:
        return _talk.throw(answer) if isinstance(answer, RlrolloutError) else _talk.send(answer)
    except (StopIteration, OSError):
        return None


async def _converse(session: Session) -> None:
    while (message := _line.receive()) is not None:
        _line.send(frame := await session.answer(message))
        if frame is None:
            return
