"""One vLLM server's HTTP calls."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import orjson

from rlrollout.addresses import read_secret, without_secret
from rlrollout.config.backend import BackendConfig
from rlrollout.errors import RunError, describe
from rlrollout.types import Json

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 8.0
_FLAGS = {
    "/v1/load_lora_adapter": "Start it with --enable-lora, --max-lora-rank, --max-loras 2 and "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and see that it can read backend.weights_dir.",
    "/pause": "For full weights, start it with VLLM_SERVER_DEV_MODE=1.",
    "/collective_rpc": "See that it can read backend.weights_dir.",
    "/v1/models": "If it has an --api-key, name the variable that holds it in backend.key_variable.",
}


class Passing(Exception):
    """A fault that may be gone at the next try."""


class Refused(RunError):
    def __init__(self, words: str, status: int) -> None:
        super().__init__(words)
        self.status = status


class Server:
    def __init__(self, url: str, config: BackendConfig, session: aiohttp.ClientSession) -> None:
        self.url, self._config, self._session = url.rstrip("/").removesuffix("/v1"), config, session
        self._key = read_secret("backend.key_variable", config.key_variable)
        self.model = ""  # its name for the base model
        self.swapping = asyncio.Lock()

    async def call(self, path: str, body: Json | None = None, *, method: str = "POST") -> Any:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            async with self._session.request(
                method, self.url + path, json=body, headers=headers, allow_redirects=False
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Passing(describe(error)) from None
        if response.status == 200:
            try:
                return orjson.loads(content) if response.content_type == "application/json" else None
            except orjson.JSONDecodeError as error:
                raise Passing(f"{path} gave broken JSON: {error}") from None
        said = content.decode(errors="replace")
        words = f"{path} gave {response.status}: {without_secret(said, self._key)[:500]}"
        words += f" {_FLAGS.get(path.partition('?')[0], '')}"
        if response.status in (408, 429) or response.status >= 500:
            raise Passing(words.strip())
        raise Refused(f"vLLM at {self.url}: {words.strip()}", response.status)

    async def retrying[Result](self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """`attempt` must be safe to repeat from its start."""
        wait, deadline = _FIRST_WAIT, None
        while True:
            try:
                return await attempt()
            except Passing as fault:
                deadline = deadline or time.monotonic() + self._config.retry_seconds
                if (left := deadline - time.monotonic()) <= 0:
                    seconds = f"backend.retry_seconds={self._config.retry_seconds:g}"
                    raise RunError(f"vLLM at {self.url} failed for {seconds}. {fault}") from None
            await asyncio.sleep(min(left, wait * random.uniform(0.5, 1)))
            wait = min(_LONGEST_WAIT, 2 * wait)
