"""The connection to Tinker: its calls' deadlines and errors, what they spend, and its samplers."""

import asyncio
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import tinker

from rlrollout.addresses import without_secret
from rlrollout.backends.remote import RemoteSampler, seed_of
from rlrollout.config.schema import Config
from rlrollout.errors import InputError, RunError, describe
from rlrollout.model.source import TINKER_FILE
from rlrollout.store.files import read_json
from rlrollout.types import Completion, Json, Request

KEY_VARIABLE = "TINKER_API_KEY"
_LEAVING_SECONDS = 5


def saved_in(folder: str | Path) -> Json:
    """Where a checkpoint's weights are on the service. Empty for any other model."""
    file = Path(folder, TINKER_FILE)
    return read_json(file) if file.is_file() else {}


class Service:
    """The SDK repeats a call that met a timeout, 429 or 5xx, under one sequence number. We never repeat one."""

    def __init__(self, config: Config) -> None:
        if not (key := os.environ.get(KEY_VARIABLE)):
            raise InputError(f"backend.kind tinker needs its key in the environment variable {KEY_VARIABLE}.")
        os.environ["TINKER_TELEMETRY"] = "0"
        logging.getLogger("tinker").addHandler(
            logging.NullHandler()
        )  # or it prints each error, unescaped, before we do
        self._key, self._settings, self.spent = key, config.backend, 0
        self.start = saved_in(config.model.name)
        self.base_model: str = self.start.get("base_model") or config.backend.model or config.model.name
        self.client: Any = None

    async def connect(self) -> None:
        url = self._settings.url[0] if self._settings.url else None
        self.client = await self.ask("connecting", lambda: tinker.ServiceClient(base_url=url, api_key=self._key))

    async def context_limit(self) -> int | None:
        rest = await self.ask("connecting", self.client.create_rest_client)
        listing = getattr(rest, "get_server_capabilities", None) or self.client.get_server_capabilities  # SDK 0.27
        models = (await self.ask("listing its models", listing)).supported_models
        own = next((each for each in models if each.model_name == self.base_model), None)
        return getattr(own, "max_context_length", None)

    async def close(self) -> None:
        if self.client:
            with suppress(Exception):  # the service ends an idle session by itself
                await asyncio.wait_for(self.client.close("success").result_async(), _LEAVING_SECONDS)

    def spend(self, tokens: int) -> None:
        if self.spent + tokens > self._settings.token_budget:
            raise RunError(
                f"The run has spent {self.spent:,} tokens on Tinker, and its next call could pass backend.token_budget="
                f"{self._settings.token_budget:,}. To go on, raise that and --resume."
            )
        self.spent += tokens

    async def ask(self, what: str, call: Callable[[], Any]) -> Any:
        try:
            async with asyncio.timeout(self._settings.timeout):
                answer = await asyncio.to_thread(call)
                if hasattr(answer, "result_async"):
                    return await answer.result_async()
                return await asyncio.wrap_future(answer) if isinstance(answer, Future) else answer
        except TimeoutError:
            raise RunError(f"Tinker did not finish {what} in backend.timeout={self._settings.timeout:g} s.") from None
        except Exception as error:
            raise RunError(f"Tinker failed at {what}. {without_secret(describe(error), self._key)[:1000]}") from None

    async def sampling_client(self, path: str | None, base_model: str | None = None) -> Any:
        which = {"model_path": path} if path else {"base_model": base_model or self.base_model}
        return await self.ask("opening a sampler", lambda: self.client.create_sampling_client(**which))

    async def logprobs(self, client: Any, tokens: list[int]) -> list[float]:
        """Of each token after those before it. Count from the end: for the first, Tinker has None and SkyRL nothing."""
        self.spend(len(tokens) + 1)
        return list(await self.ask("scoring", lambda: client.compute_logprobs(tinker.ModelInput.from_ints(tokens))))


class TinkerSampler(RemoteSampler):
    """A sampling client is a snapshot, so all of a reply has one version."""

    def __init__(self, service: Service, stop_ids: frozenset[int]) -> None:
        super().__init__()
        self._service, self._stop = service, sorted(stop_ids)
        self._client: Any = None

    async def swap(self, weights: Any, version: int) -> None:
        self._client, self.version = weights, version

    async def complete(self, request: Request) -> Completion:
        service, client, version = self._service, self._client, self.version
        settings = tinker.SamplingParams(
            max_tokens=request.max_new_tokens,
            temperature=request.temperature,
            top_p=1,
            top_k=-1,
            stop=self._stop,
            seed=seed_of(request),
        )
        service.spend(len(request.prompt_ids) + request.max_new_tokens)
        prompt = tinker.ModelInput.from_ints(request.prompt_ids)
        (reply,) = (await service.ask("sampling", lambda: client.sample(prompt, 1, settings))).sequences
        ids = list(reply.tokens)
        service.spent -= request.max_new_tokens - len(ids)
        return Completion(ids, list(reply.logprobs or []), [version] * len(ids), reply.stop_reason == "length")
