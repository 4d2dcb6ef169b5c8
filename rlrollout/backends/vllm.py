"""Samples on vLLM servers, over HTTP. Weights reach them through a folder."""

import asyncio
import logging
import secrets
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import aiohttp

from rlrollout.backends.remote import RemoteSampler, seed_of
from rlrollout.backends.vllm_server import Passing, Refused, Server
from rlrollout.config.schema import Config
from rlrollout.errors import InputError, RunError, suggest
from rlrollout.model.chat import Chat
from rlrollout.store.checkpoints import Checkpoint
from rlrollout.types import Completion, Episode, Json, Request, Stream, Turn

logger = logging.getLogger(__name__)

_PROBE = [{"role": "user", "content": "Tell me something about the sea."}]
_PROBE_TOKENS = 24
_LEAVING_SECONDS = 5
# Left out, each of these would come from the model's own generation settings.
_PLAIN_SAMPLING = {
    "n": 1,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "min_tokens": 0,
    "watermarking": False,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "stop": [],
    "ignore_eos": True,
    "logprobs": 0,
    "return_token_ids": True,
    "return_weight_versions": True,
}


class VllmSampler(RemoteSampler):
    """Each set of weights has a label: an adapter's name, or the server's weight version. A reply must bear one."""

    def __init__(self, config: Config, chat: Chat, gap: Callable[[Episode], Awaitable[float]]) -> None:
        """`gap` compares an episode's log-probs with the learner's."""
        super().__init__()
        self._config, self._chat, self._gap, self._lora = config, chat, gap, config.model.lora is not None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=config.sampler.max_batch * len(config.backend.url or ()) + 8),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=config.backend.timeout),
        )
        self._room = asyncio.Semaphore(config.sampler.max_batch * len(config.backend.url or ()))
        self._servers = [Server(url, config.backend, self._session) for url in config.backend.url or ()]
        self._versions: dict[str, int] = {}
        self._folders: dict[str, Path] = {}
        self._labels: dict[Server, str] = {}  # the newest that each has been given
        self._in_use: Counter[str] = Counter()

    async def connect(self) -> None:
        for server in self._servers:
            listed = await server.retrying(partial(server.call, "/v1/models", method="GET"))
            cards = {card["id"]: card for card in (listed or {}).get("data", []) if not card.get("parent")}
            server.model = self._config.backend.model or next(iter(cards), "")
            if server.model not in cards:
                hint = suggest(server.model, cards)
                raise InputError(f"backend.model: vLLM at {server.url} does not serve '{server.model}'. {hint}")
            name = self._config.model.name
            if self._lora and Checkpoint.at(Path(name)) and cards[server.model].get("root") != name:
                raise InputError(
                    f"An adapter needs its base on vLLM at {server.url}, and model.name is an earlier run. Write that "
                    "out with rlrollout export, serve the folder, and name it in model.name."
                )
            if length := cards[server.model].get("max_model_len"):
                self.longest = self._chat.context_limit = min(length, self._chat.context_limit)

    async def complete(self, request: Request) -> Completion:
        group = request.seed[3 if request.serving else 2] if request.seed[3:] else sum(request.seed)
        server = self._servers[group % len(self._servers)]  # a group stays with the cache that holds its prompt
        async with self._room:
            return await server.retrying(partial(self._complete_on, server, request))

    async def swap(self, weights: Path, version: int) -> None:
        """Takes the folder over."""
        label = f"rlrollout-{version}-{secrets.token_hex(4)}"
        self._versions[label], self._folders[label] = version, weights

        async def renew(server: Server) -> None:
            async with server.swapping:
                await server.retrying(partial(self._install, server, label))
            await self._require_agreement(server, version)

        for outcome in await asyncio.gather(*map(renew, self._servers), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        await self._drop([old for old in self._folders if old != label and not self._in_use[old]])

    async def close(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._drop(list(self._folders)), _LEAVING_SECONDS)
        await self._session.close()

    async def _install(self, server: Server, label: str) -> None:
        path = str(self._folders[label])
        if self._lora:
            await server.call("/v1/load_lora_adapter", {"lora_name": label, "lora_path": path, "load_inplace": True})
        else:
            await server.call("/pause?mode=keep&clear_cache=true")
            try:
                await server.call("/update_weight_version", {"new_version": "changing"})  # in case the rest fails
                await server.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
                await server.call("/update_weight_version", {"new_version": label})
                if not (await server.call("/reset_prefix_cache?reset_running_requests=true"))["success"]:
                    raise Passing("it could not flush its prefix cache")
            finally:
                await server.call("/resume")
        self._labels[server] = label

    async def _drop(self, labels: list[str]) -> None:
        for label in labels:
            for server in self._servers if self._lora else ():
                with suppress(Passing, Refused):  # a server that is away has lost it anyway
                    await server.call("/v1/unload_lora_adapter", {"lora_name": label})
            await asyncio.to_thread(shutil.rmtree, self._folders.pop(label), ignore_errors=True)

    async def _complete_on(self, server: Server, request: Request, **changes: int) -> Completion:
        label = self._labels[server]
        body: Json = _PLAIN_SAMPLING | {
            "model": label if self._lora else server.model,
            "prompt": request.prompt_ids,
            "max_tokens": request.max_new_tokens,
            "temperature": request.temperature,
            "seed": seed_of(request),
            "stop_token_ids": sorted(self._chat.stop_ids),
        }
        self._in_use[label] += 1
        try:
            (choice,) = (await server.call("/v1/completions", body | changes))["choices"]
        except Refused as refusal:
            if not (self._lora and refusal.status == 404):
                raise
            raise await self._restore(server, label) from None
        finally:
            self._in_use[label] -= 1
        ids, spans = choice.get("token_ids"), choice.get("weight_versions")
        if choice["finish_reason"] not in ("stop", "length"):
            raise Passing(f"a reply ended with '{choice['finish_reason']}'")
        if ids is None or not (self._lora or spans):
            raise RunError(f"vLLM at {server.url} gives no token ids or weight versions. Use release 0.33 or later.")
        labels = (
            [label] * len(ids) if self._lora else [s["version"] for s in spans for _ in range(s["start"], s["end"])]
        )
        if not self._versions.keys() >= set(labels):
            raise await self._restore(server, label)
        versions = [self._versions[each] for each in labels]
        return Completion(ids, choice["logprobs"]["token_logprobs"], versions, choice["finish_reason"] == "length")

    async def _restore(self, server: Server, label: str) -> Passing:
        """The server has restarted, or another client has changed its weights. The reply is thrown away."""
        if not server.swapping.locked():
            async with server.swapping:
                if self._labels[server] == label and not await self._holds(server, label):
                    logger.warning(f"vLLM at {server.url} has lost the run's weights, so it is given them again.")
                    await self._install(server, label)
        return Passing("it keeps losing the run's weights. Is another run using it?")

    async def _holds(self, server: Server, label: str) -> bool:
        if self._lora:
            return any(card["id"] == label for card in (await server.call("/v1/models", method="GET"))["data"])
        return bool((await server.call("/weight_info", method="GET"))["weight_version"] == label)

    async def _require_agreement(self, server: Server, version: int) -> None:
        prompt, temperature = self._chat.encode_prompt(_PROBE), self._config.rollout.temperature
        tokens = min(_PROBE_TOKENS, self._chat.context_limit - len(prompt))
        request = Request(prompt, tokens, temperature, (self._config.run.seed, Stream.PROBE, version))
        if temperature != 1:  # of one candidate, the processed log-prob is 0
            certain = await server.retrying(partial(self._complete_on, server, request, top_k=1))
            if min(certain.logprobs) < -1e-3:
                raise RunError(
                    f"vLLM at {server.url} reports log-probs from before the temperature. "
                    "Start it with --logprobs-mode processed_logprobs, or set rollout.temperature=1."
                )
        reply = await server.retrying(partial(self._complete_on, server, request))
        turn = Turn("", "", prompt, reply.ids, reply.logprobs, reply.versions)
        if not (gap := await self._gap(Episode("probe", 0, 0, [turn]))) <= self._config.backend.max_gap:
            raise RunError(
                f"The log-probs of vLLM at {server.url} differ from the learner's by {gap:.2f} a token, which is over "
                "backend.max_gap. Serve the model that model.name names, with the learner's --dtype, and without "
                "--quantization or --kv-cache-dtype."
            )
