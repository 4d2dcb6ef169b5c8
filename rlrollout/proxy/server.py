"""The proxy's routes, and who may use them."""

import logging
import socket
import time
from functools import partial
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from rlrollout.addresses import API_KEY_VARIABLE, bears, from_a_web_page, is_loopback
from rlrollout.errors import InputError, describe
from rlrollout.proxy.completions import Completions, json_response, turn_name
from rlrollout.proxy.judges import Verdict
from rlrollout.proxy.requests import ApiError, FeedbackRequest
from rlrollout.proxy.turns import Turns
from rlrollout.types import Json

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 4 << 20
_SECONDS_TO_FINISH = 5.0  # for replies in flight when the run ends


class Server:
    def __init__(self, completions: Completions, turns: Turns, model: str, key: str | None) -> None:
        self._completions, self._turns, self._key = completions, turns, key
        self._model = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "rlrollout"}
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        app.add_routes(
            [
                web.get("/healthz", self._health),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._one_model),
                web.post("/v1/chat/completions", completions.handle),
                web.post("/v1/feedback", self._feedback),
                web.get("/v1/training", self._training),
                web.post("/v1/training/{action:pause|resume}", self._training),
            ]
        )
        # aiohttp would log a traceback for every client that does not speak HTTP.
        quiet = logging.Logger(__name__, logging.CRITICAL)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, logger=quiet, shutdown_timeout=_SECONDS_TO_FINISH
        )

    async def listen(self, bound: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, bound, backlog=1024).start()

    async def close(self) -> None:
        if self._runner.server:
            await self._runner.cleanup()

    def status(self) -> Json:
        return self._turns.status() | {"requests": self._completions.in_flight}

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._admit(request)
            return await handler(request)
        except ApiError as error:
            refusal = error
        except web.HTTPRequestEntityTooLarge:
            refusal = _too_large()
        except web.HTTPException as error:
            refusal = ApiError(error.status, f"{error.reason}: {request.method} {request.path!a}")
        except web.RequestPayloadError:
            refusal = ApiError(400, "The body cannot be decoded.")
        except ConnectionError:
            raise
        except Exception as error:
            logger.warning(f"A request failed. {describe(error)}")
            refusal = ApiError(500, "The request failed.")
        response = json_response(refusal.body, refusal.status)
        if refusal.status == 429:
            response.headers["Retry-After"] = "1"
        return response

    def _admit(self, http: web.Request) -> None:
        if self._key is None:
            # A page that has pointed its own name at loopback still has to give that name as the host.
            if from_a_web_page(http.headers.get("Origin"), http.host) or not _is_own_name(http.host):
                raise ApiError(
                    403,
                    f"Requests from web pages, or to other host names, are refused while {API_KEY_VARIABLE} is unset.",
                )
        elif http.path != "/healthz" and not bears(http.headers.get("Authorization"), self._key):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
        if (http.content_length or 0) > MAX_BODY_BYTES:
            raise _too_large()

    async def _health(self, _: web.Request) -> web.Response:
        return json_response({"ok": True})

    async def _models(self, _: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._model]})

    async def _one_model(self, http: web.Request) -> web.Response:
        return json_response(self._model | {"id": http.match_info["name"]})

    async def _feedback(self, http: web.Request) -> web.Response:
        request = FeedbackRequest.read(await http.read())
        try:
            taken = await self._turns.give(turn_name(request.id, request.index), Verdict(request.score, request.hint))
        except InputError as error:
            raise ApiError(400, f"{error}.") from None
        if not taken:
            raise ApiError(404, "No reply with this id awaits feedback. It may be trained on or expired.", param="id")
        return json_response({"ok": True})

    async def _training(self, http: web.Request) -> web.Response:
        if action := http.match_info.get("action"):
            self._turns.pause(action == "pause")
        return json_response(self.status())


_too_large = partial(ApiError, 413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")


def _is_own_name(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname)
    except ValueError:
        return False
