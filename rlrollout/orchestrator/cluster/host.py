"""The Ray actor: it holds one of the objects that a local run uses, and runs that object's methods."""

import asyncio
import logging
import os
import shutil
import socket
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple

from rlrollout.config.schema import Config
from rlrollout.errors import RlrolloutError, RunError, describe
from rlrollout.model.allocator import reuse_freed_memory
from rlrollout.orchestrator.cluster.shipping import settle_in, under

_MOST_LOG_LINES = 1000


class Answer(NamedTuple):
    """Every answer also says how the actor is."""

    value: Any
    error: RlrolloutError | None
    busy_seconds: float
    stuck_seconds: float
    log: list[tuple[int, str]]


class Host(logging.Handler):
    def __init__(self, name: str) -> None:
        super().__init__()
        reuse_freed_memory()
        self._held: Any = None
        self._stack, self._log = AsyncExitStack(), deque[tuple[int, str]](maxlen=_MOST_LOG_LINES)
        self._root = Path(tempfile.gettempdir(), f"rlrollout-{name}")
        shutil.rmtree(self._root, ignore_errors=True)  # what the actor that this one replaces has left
        self._root.mkdir(0o700)
        logger = logging.getLogger("rlrollout")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._log.append((record.levelno, record.getMessage()))

    async def run(self, method: Callable[..., Awaitable[Any]], own: bool, *arguments: Any) -> Answer:
        """`method` is the host's if `own`, and otherwise the held object's."""
        value, failure = None, None
        try:
            value = await method(self if own else self._held, *arguments)
        except RlrolloutError as error:
            failure = error
        except Exception as error:
            failure = RunError(describe(error))
        busy, stuck = (getattr(self._held, name, 0.0) for name in ("busy_seconds", "stuck_seconds"))
        return Answer(value, failure, busy, stuck, [self._log.popleft() for _ in range(len(self._log))])

    async def locate(self) -> tuple[str, int]:
        return socket.gethostname(), os.getpid()

    async def receive(self, path: Path, chunk: Any) -> None:
        def append() -> None:
            (copy := under(self._root, path)).parent.mkdir(parents=True, exist_ok=True)
            with copy.open("ab") as file:
                file.write(chunk)

        await asyncio.to_thread(append)

    async def open(self, opener: Callable[..., Awaitable[Any]], config: Config, variables: dict[str, str]) -> Path:
        os.environ |= variables
        self._held = await opener(await asyncio.to_thread(settle_in, config, self._root), self._stack)
        return self._root

    async def leave(self) -> None:
        await asyncio.to_thread(shutil.rmtree, self._root, ignore_errors=True)
        await self._stack.aclose()
