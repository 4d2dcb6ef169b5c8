"""Carries every AWS request to one emulator, whatever endpoint it was built for. This runs inside a CLI worker."""

import http.client
import io
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from rlrollout.envs.aws.containment import ENDPOINT
from rlrollout.envs.aws.policy import Refusal
from rlrollout.envs.aws.records import Emulator
from rlrollout.errors import EpisodeError, describe

_MOST_CONNECTIONS = 512


class _Body(io.BytesIO):
    def stream(self) -> Iterator[bytes]:
        yield self.read()


class Transport:
    def __init__(self) -> None:
        self.emulator = Emulator(0, 0)
        self.fault: EpisodeError | None = None  # kept, because the CLI prints an error instead of raising it
        self._connections: dict[Emulator, http.client.HTTPConnection] = {}

    def address(self) -> tuple[str, int]:
        return "127.0.0.1", self.emulator.port

    def exchange(self, method: str, path: str, body: Any = None, headers: Any = ()) -> tuple[int, Any, bytes]:
        connection = self._connections.pop(self.emulator, None) or http.client.HTTPConnection(*self.address())
        try:
            connection.request(method, path, body, {**dict(headers), "Host": ENDPOINT})
            response = connection.getresponse()
            answer = response.status, dict(response.headers), response.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            self.fault = EpisodeError(f"The emulator stopped answering. {describe(error)}")
            raise self.fault from None
        except ValueError:  # a header that HTTP cannot carry
            connection.close()
            raise
        self._connections[self.emulator] = connection
        if len(self._connections) > _MOST_CONNECTIONS:
            self._connections.pop(next(iter(self._connections))).close()
        return answer

    def send(self, request: Any, **_: Any) -> Any:
        """A handler for botocore's `before-send`."""
        from botocore.awsrequest import AWSResponse

        url = urlsplit(request.url)
        if url.path.startswith("/_"):
            raise Refusal("that name belongs to the emulator")
        body = request.body.read() if hasattr(request.body, "read") else request.body
        headers = {name: value for name, value in request.headers.items() if name != "Expect"}
        path = (url.path or "/") + (url.query and f"?{url.query}")
        status, answered, content = self.exchange(
            request.method, path, body.encode() if isinstance(body, str) else body, headers
        )
        return AWSResponse(request.url, status, answered, _Body(content))
