"""WebSocket connections to OpenEnv servers: frames, faults and reconnection."""

import asyncio
import json
import random
import time
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

import orjson
from websockets.asyncio.client import ClientConnection, connect
from websockets.asyncio.server import broadcast
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from rlrollout.addresses import is_loopback
from rlrollout.errors import EpisodeError, InputError, RunError, describe
from rlrollout.types import Json

MAX_FRAME_BYTES = 16 << 20

_HANDSHAKE_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_SCHEMES = {"http": "", "ws": "", "https": "s", "wss": "s"}


class Lost(EpisodeError):
    """The connection is gone, and its episode with it."""


class Refused(EpisodeError):
    """The server answered with an error frame."""

    def __init__(self, url: str, details: Json) -> None:
        self.code, self.details = details.get("code"), details
        super().__init__(f"{url} answered {self.code}: {str(details.get('message'))[:300]}")


class TooSmall(InputError):
    def __init__(self, size: int, capacity: int) -> None:
        self.capacity = capacity
        super().__init__(
            f"The servers hold {capacity} sessions at most, and the pool needs {size}. "
            "Raise the servers' limit, or lower env.pool_size and rollout.group_size."
        )


@dataclass(frozen=True)
class Address:
    http: str
    socket: str
    local: bool

    @classmethod
    def parse(cls, url: str) -> "Address":
        try:
            parts = urlsplit(url)
            valid = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise InputError(
                f"env.url: '{url}' is not an http, https, ws or wss address, such as http://localhost:8000."
            )
        if parts.password:
            raise InputError("env.url: a password here would be saved with the run. Use env.token_variable.")
        secure, rest = _SCHEMES[parts.scheme], parts.netloc + parts.path.rstrip("/").removesuffix("/ws")
        query = parts.query and f"?{parts.query}"
        return cls(f"http{secure}://{rest}", f"ws{secure}://{rest}/ws{query}", is_loopback(parts.hostname))


class Servers:
    """What a pool's connections know together about the servers behind it."""

    def __init__(self, urls: Sequence[str], token: str | None, step_seconds: float, reconnect_seconds: float) -> None:
        self.addresses = [Address.parse(url) for url in urls]
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.step_seconds, self.reconnect_seconds = step_seconds, reconnect_seconds
        self.capacities: dict[Address, int] = {}
        self.down_since: float | None = None  # of the first fault after the last answer

    async def pause(self, attempt: int, began: float, fault: Exception) -> None:
        """Waits before a further attempt, or raises when there has been time enough."""
        now = time.monotonic()
        self.down_since = self.down_since or now
        reason = f"for {self.reconnect_seconds:g} s (env.reconnect_timeout). The last error: {fault}"
        if now - self.down_since > self.reconnect_seconds:
            raise RunError(f"No environment server has served an episode {reason}")
        if now - began > 2 * self.reconnect_seconds:
            raise EpisodeError(f"One connection has found no place {reason}")
        if (attempt + 1) % len(self.addresses) == 0:  # the other servers are tried at once
            rounds = min(attempt // len(self.addresses), 10)
            await asyncio.sleep(min(_LONGEST_PAUSE, _FIRST_PAUSE * 2**rounds) * random.uniform(0.5, 1))

    async def schema(self) -> Json:
        began, attempt = time.monotonic(), 0
        while True:
            try:
                schema = await asyncio.to_thread(self._fetch_schema, self.addresses[attempt % len(self.addresses)])
            except Lost as fault:
                await self.pause(attempt, began, fault)
                attempt += 1
            else:
                self.down_since = None
                return schema

    def _fetch_schema(self, address: Address) -> Json:
        request = urllib.request.Request(f"{address.http}/schema")
        for name, value in self.headers.items():
            request.add_unredirected_header(name, value)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if address.local else None))
        advice = "Check env.url, or set both env.action_field and env.observation_field."
        try:
            with opener.open(request, timeout=min(_HANDSHAKE_SECONDS, self.reconnect_seconds)) as response:
                schema = json.loads(response.read(MAX_FRAME_BYTES))
        except urllib.error.HTTPError as error:
            _refuse_if_lasting(address, error.code, advice)
            raise Lost(f"{request.full_url} answered HTTP {error.code}") from None
        except (OSError, HTTPException) as error:
            raise Lost(f"Cannot reach {address.http}: {getattr(error, 'reason', None) or describe(error)}") from None
        except (ValueError, RecursionError):
            schema = None
        if not (
            isinstance(schema, dict) and all(isinstance(schema.get(key), dict) for key in ("action", "observation"))
        ):
            raise InputError(f"{request.full_url} is not an OpenEnv schema. {advice}")
        return schema


def _refuse_if_lasting(address: Address, status: int, advice: str) -> None:
    if status in (401, 403):
        raise InputError(f"{address.http} answered HTTP {status}. Check env.url, and the token in env.token_variable.")
    if status in (400, 404, 405):
        raise InputError(f"{address.http} answered HTTP {status}, as no OpenEnv server does. {advice}")


class Connection:
    def __init__(self, servers: Servers, place: int) -> None:
        self._servers, self._place = servers, place
        self._socket: ClientConnection | None = None
        self._deadline = 0.0  # of the request in flight
        self._timer: asyncio.TimerHandle | None = None

    @property
    def address(self) -> Address:
        return self._servers.addresses[self._place % len(self._servers.addresses)]

    async def request(self, frame: Json) -> Json:
        """The answer's data. It is sent once: a step that may have run is never repeated."""
        socket = self._socket
        if socket is None:
            raise Lost(f"The connection to {self.address.http} is closed")
        # Unlike `send`, this is no coroutine, and lets us read what a full server said before it hung up.
        broadcast([socket], encode(frame), text=True)
        self._deadline = time.monotonic() + self._servers.step_seconds
        if self._timer is None:
            self._check_deadline()
        try:
            answer = orjson.loads(await socket.recv(decode=False))
            kind, data = answer["type"], answer["data"]
            if kind not in ("error", "state" if frame["type"] == "state" else "observation") or type(data) is not dict:
                raise TypeError
        except BaseException as error:
            # An answer that came late would be taken for the next request's.
            timed_out = (
                self._socket is None and isinstance(error, ConnectionClosed) and time.monotonic() >= self._deadline
            )
            self.abort()
            if reason := _fault(TimeoutError() if timed_out else error, self._servers.step_seconds):
                raise Lost(f"{self.address.http} {reason}") from None
            raise
        finally:
            self._deadline = 0.0
        if kind == "error":
            raise Refused(self.address.http, data)
        self._servers.down_since = None
        return data

    async def begin(self, frame: Json, pool_size: int = 0) -> Json:
        """Sends a frame that is safe to repeat, connecting and waiting for a place as need be."""
        servers, began, attempt = self._servers, time.monotonic(), 0
        while True:
            try:
                if self._socket is None:
                    await self._connect()
                return await self.request(frame)
            except Refused as refusal:
                if refusal.code in ("CAPACITY_REACHED", "FACTORY_ERROR", "SESSION_ERROR"):
                    self.abort()
                if refusal.code != "CAPACITY_REACHED":
                    raise
                self._note_capacity(refusal.details.get("max_sessions"), pool_size)
                fault: Exception = refusal
            except Lost as lost:
                fault = lost
            self._place += 1
            await servers.pause(attempt, began, fault)
            attempt += 1

    def abort(self) -> None:
        socket, self._socket = self._socket, None
        if socket and not socket.transport.is_closing():
            socket.transport.abort()

    async def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            await socket.close()

    def _check_deadline(self) -> None:
        """One timer serves many requests, since a timer for each costs a tenth of a quick step."""
        self._timer, left = None, self._deadline - time.monotonic()
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check_deadline)
        elif self._deadline:
            self.abort()

    def _note_capacity(self, sessions: Any, pool_size: int) -> None:
        capacities = self._servers.capacities
        if isinstance(sessions, int):
            capacities[self.address] = sessions
        if capacities.keys() == set(self._servers.addresses) and sum(capacities.values()) < pool_size:
            raise TooSmall(pool_size, sum(capacities.values()))

    async def _connect(self) -> None:
        address = self.address
        try:
            self._socket = await connect(
                address.socket,
                additional_headers=self._servers.headers,
                proxy=None if address.local else True,
                compression=None,
                max_size=MAX_FRAME_BYTES,
                open_timeout=min(_HANDSHAKE_SECONDS, self._servers.reconnect_seconds),
                close_timeout=2,
                ping_interval=None,  # a server that is busy with a step may miss pings; the step's timeout is enough
            )
        except (OSError, WebSocketException) as error:
            if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
                _refuse_if_lasting(address, error.response.status_code, "Check env.url.")
            raise Lost(f"Cannot reach {address.http}: {describe(error)}") from None


def encode(frame: Json) -> bytes:
    return orjson.dumps(frame, default=lambda value: float(value) if isinstance(value, float) else str(value))


def _fault(error: BaseException, seconds: float) -> str | None:
    if isinstance(error, TimeoutError):
        return f"gave no answer within env.step_timeout, {seconds:g} s"
    if isinstance(error, ConnectionClosed):
        too_big = error.sent is not None and error.sent.code == 1009
        return (
            f"sent a frame of more than {MAX_FRAME_BYTES >> 20} MiB" if too_big else f"closed the connection: {error}"
        )
    return "sent a malformed frame" if isinstance(error, ValueError | LookupError | TypeError) else None
