"""Serves an environment's slots over OpenEnv's WebSocket protocol, one to each connection."""

import asyncio
import socket
from contextlib import suppress
from http import HTTPStatus
from itertools import count
from urllib.parse import urlsplit

from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from rlrollout.addresses import bears, from_a_web_page
from rlrollout.config.environments import PythonConfig
from rlrollout.envs.base import Environment
from rlrollout.envs.openenv import direct
from rlrollout.envs.openenv.connection import MAX_FRAME_BYTES, encode
from rlrollout.envs.openenv.dialects import HELD_OUT_COUNTS
from rlrollout.envs.openenv.session import SCHEMA, Session, error_frame
from rlrollout.envs.play import Play
from rlrollout.envs.python.environment import PythonEnvironment, dismiss
from rlrollout.envs.slots import Slot
from rlrollout.envs.tasks import TaskSets
from rlrollout.errors import InputError, RlrolloutError, RunError
from rlrollout.types import Episode, Json, Task

TOKEN_VARIABLE = "RLROLLOUT_ENV_TOKEN"

# The kernel answers these probes, so a client that is busy keeps its place, and one that has vanished loses it.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 60_000}


class EnvServer:
    def __init__(self, environment: Environment, tasks: TaskSets, token: str | None) -> None:
        self._environment, self._tasks, self._token = environment, tasks, token
        self._seeds = count()
        self._schema = SCHEMA | (
            {} if environment.config.env.tasks_are_seeds else {HELD_OUT_COUNTS: tasks.held_out_counts()}
        )
        self._direct = isinstance(environment, PythonEnvironment)

    async def task_for(self, request: Json) -> Task:
        if request.get("seed") is None:
            request["seed"] = next(self._seeds)
        if type(request["seed"]) is not int or request["seed"] < 0:
            raise InputError("'seed' must be a whole number of 0 or more.")
        task = self._environment.task_for(request, self._tasks)
        if request.keys() - {"seed", "tier"}:
            await self._environment.scorer.check([task])
        return task

    async def score(self, task: Task, episode: Episode, play: Play) -> Episode:
        await self._environment.score(task, [(episode, play)])
        return episode

    async def listen(self, host: str, port: int) -> Server:
        if isinstance(self._environment, PythonEnvironment):
            await self._environment.forker.preload(direct.__name__)
        try:
            return await serve(
                self._handle,
                host,
                port,
                process_request=self._route,
                compression=None,
                max_size=MAX_FRAME_BYTES,
                ping_interval=None,
                close_timeout=2,
                backlog=1024,
            )
        except OSError as error:
            raise InputError(f"Cannot listen on {host} port {port}: {error.strerror}.") from None

    def _route(self, connection: ServerConnection, request: Request) -> Response | None:
        path, pool = urlsplit(request.path).path.rstrip("/"), self._environment.pool
        authorization, origin, host = (
            next(iter(request.headers.get_all(name)), None) for name in ("Authorization", "Origin", "Host")
        )
        if self._token and path != "/health" and not bears(authorization, self._token):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header 'Authorization: Bearer TOKEN'.\n")
        if not self._token and from_a_web_page(origin, host):
            return connection.respond(HTTPStatus.FORBIDDEN, "Web pages may not use this server.\n")
        if path == "/ws":
            if self._direct:
                connection.transport.pause_reading()  # its frames are for another process
            return None
        pages = {
            "/health": {"status": "healthy", "active_sessions": pool.busy, "max_sessions": len(pool.slots)},
            "/schema": self._schema,
            "/metadata": {"name": self._environment.config.env.kind, "description": "Served by rlrollout."},
        }
        if path not in pages:
            return connection.respond(HTTPStatus.NOT_FOUND, "Episodes are played on /ws.\n")
        response = connection.respond(HTTPStatus.OK, encode(pages[path]).decode())  # type: ignore[arg-type]
        del response.headers["Content-Type"]
        response.headers["Content-Type"] = "application/json"
        return response

    async def _handle(self, connection: ServerConnection) -> None:
        pool = self._environment.pool
        size = len(pool.slots)
        if pool.busy == size:
            full = error_frame(
                "CAPACITY_REACHED", f"All {size} sessions are taken.", active_sessions=size, max_sessions=size
            )
            connection.transport.resume_reading()
            with suppress(ConnectionClosed):
                await connection.send(encode(full), text=True)
            return
        slots = await pool.take(1)
        _keep_alive(connection.transport.get_extra_info("socket"))
        talking = asyncio.create_task(self._hand_over(connection) if self._direct else self._talk(connection, slots[0]))
        # A client that hangs up in mid-step frees its slot at once.
        closed = asyncio.create_task(connection.wait_closed())
        closed.add_done_callback(lambda _: talking.cancel())
        with suppress(asyncio.CancelledError):
            await pool.run(slots, [talking])

    async def _talk(self, connection: ServerConnection, slot: Slot) -> None:
        environment = self._environment
        session = Session(self, slot, environment.config.rollout.max_turns, environment.rewards_are_levels)
        with suppress(ConnectionClosed):
            while answer := await session.answer(await connection.recv(decode=False)):
                await connection.send(encode(answer), text=True)

    async def _hand_over(self, connection: ServerConnection) -> None:
        environment = self._environment
        config = environment.config.env
        assert isinstance(environment, PythonEnvironment) and isinstance(config, PythonConfig)
        worker = await environment.forker.fork(connection.transport.get_extra_info("socket").fileno())
        try:
            with suppress(RunError):  # the process ended
                limits = environment.config.rollout.max_turns, environment.pool.busy
                question = await worker.call(direct.begin, config, *limits)
                while question:
                    try:
                        answer = await getattr(self, question.method)(*question.arguments)
                    except RlrolloutError as error:
                        answer = error
                    question = await worker.call(direct.resume, answer)
        finally:
            try:
                await dismiss(worker)
            finally:
                connection.transport.abort()


def _keep_alive(peer: socket.socket) -> None:
    with suppress(OSError):  # the client may be gone already
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
