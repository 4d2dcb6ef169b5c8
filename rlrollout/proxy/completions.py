"""`POST /v1/chat/completions`."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable
from functools import partial

import orjson
from aiohttp import web

from rlrollout.config.environments import ProxyConfig
from rlrollout.config.schema import Config
from rlrollout.envs.slots import all_or_none
from rlrollout.envs.tasks import digest
from rlrollout.errors import InputError, RunError
from rlrollout.model.chat import MOST_CHARACTERS_A_TOKEN, Chat
from rlrollout.proxy.conversations import Context
from rlrollout.proxy.replies import Order, Reply
from rlrollout.proxy.requests import ApiError, ChatRequest, warn_of
from rlrollout.proxy.turns import Turns
from rlrollout.types import LOGGED_CHARACTERS, Json, Message, Policy, Stream

_BYTES_ON_THE_LOOP = 8000  # a larger request is read on a thread


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def turn_name(completion_id: str, index: int) -> str:
    return f"{completion_id}/{index}" if index else completion_id


def _as_the_policy_samples(request: ChatRequest, temperature: float) -> ChatRequest:
    """An outside engine reports one log-prob a token, so a client's own settings could not be corrected for."""
    if request.temperature == 0 and temperature == 1:  # greedy replies come with the plain log-probs
        return request
    if request.temperature not in (None, temperature) or request.top_p < 1:
        warn_of("temperature or top_p")
    return request.model_copy(update={"temperature": temperature, "top_p": 1.0})


def _event(body: Json) -> bytes:
    return b"data: " + orjson.dumps(body) + b"\n\n"


class Completions:
    def __init__(self, config: Config, chat: Chat, policy: Policy, turns: Turns, context_limit: int) -> None:
        assert isinstance(config.env, ProxyConfig)
        self.in_flight = 0  # replies being sampled, or waiting to be
        self._config, self._chat, self._policy, self._turns = config, chat, policy, turns
        self._most_in_flight, self._context_limit = config.env.max_requests, context_limit
        self._seeds = ((config.run.seed, Stream.SERVING, turns.next_id, number) for number in itertools.count())

    async def handle(self, http: web.Request) -> web.StreamResponse:
        body = await http.read()
        read = partial(self._read, body, http, next(self._seeds))
        order, context = await asyncio.to_thread(read) if len(body) > _BYTES_ON_THE_LOOP else read()
        request = order.request
        if request.n > self._most_in_flight:
            raise ApiError(400, f"n may be at most {self._most_in_flight} here.", param="n")
        if self.in_flight + request.n > self._most_in_flight:
            raise ApiError(429, "Too many requests are waiting (env.max_requests).", "rate_limit_exceeded")
        if context:
            self._turns.hear(context)
        heading = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time())}
        heading["model"] = request.model or self._config.model.name
        if request.session_id:
            heading["session_id"] = request.session_id
        chunks: asyncio.Queue[Json | None] = asyncio.Queue()
        send = chunks.put_nowait if request.stream else None
        self.in_flight += request.n
        sampling = asyncio.create_task(self._sample(order, context, str(heading["id"]), send))

        def ended(_: object) -> None:
            self.in_flight -= request.n
            chunks.put_nowait(None)

        sampling.add_done_callback(ended)
        try:
            if request.stream:
                return await self._stream(http, order, heading | {"object": "chat.completion.chunk"}, chunks, sampling)
            replies = await sampling
            choices = [reply.choice() for reply in replies]
            return json_response(heading | {"object": "chat.completion", "choices": choices, **_usage(order, replies)})
        finally:
            sampling.cancel()

    def _read(self, body: bytes, http: web.Request, seed: tuple[int, ...]) -> tuple[Order, Context | None]:
        request, rollout = ChatRequest.read(body, http.headers), self._config.rollout
        messages, tools = request.plain_messages(), request.plain_tools()
        prompt_ids = self._encode(messages, tools)
        asked = request.max_completion_tokens or request.max_tokens or rollout.max_new_tokens
        room = min(asked, rollout.max_new_tokens, self._context_limit - len(prompt_ids))
        if request.seed is not None:  # with the prompt, or a fixed seed would make the same draws for every prompt
            seed = (request.seed % 2**64, int(digest(repr(prompt_ids)), 16))
        caller = digest(repr((http.remote, http.headers.get("Authorization"), request.user, request.session_id)))
        context = Context(caller, request.session_id, messages, tools) if request.turn_type == "main" else None
        if self._config.backend.kind != "local":
            request = _as_the_policy_samples(request, rollout.temperature)
        return Order(request, prompt_ids, tools, room, rollout.temperature, seed), context

    def _encode(self, messages: list[Message], tools: list[Json] | None) -> list[int]:
        limit = self._context_limit
        try:
            if len(orjson.dumps([messages, tools])) < limit * MOST_CHARACTERS_A_TOKEN:
                if not (ids := self._chat.encode_conversation(messages, tools)):
                    raise ApiError(400, "The messages hold no text.", param="messages")
                if len(ids) < limit:
                    return ids
        except InputError as error:
            raise ApiError(400, f"messages: {error}", param="messages") from None
        words = f"This model's maximum context length is {limit} tokens, and the messages leave no room for a reply."
        raise ApiError(400, words, "context_length_exceeded", "messages")

    async def _sample(
        self, order: Order, context: Context | None, completion_id: str, send: Callable[[Json], None] | None
    ) -> list[Reply]:
        replies = [Reply(self._chat, order, index, send) for index in range(order.request.n)]
        try:
            await all_or_none(reply.sample(self._policy) for reply in replies)
        except RunError as error:
            self._turns.fail(error)
            raise ApiError(500, str(error)) from None
        for reply in replies if context else ():
            assert context
            self._keep(turn_name(completion_id, reply.index), order.request, context, reply)
        return replies

    def _keep(self, name: str, request: ChatRequest, context: Context, reply: Reply) -> None:
        message: Message = {"role": "assistant", "content": reply.message()["content"]}
        if reply.calls:
            message["tool_calls"] = [{"type": "function", "function": call._asdict()} for call in reply.calls]
        turn = reply.turn(context.messages[-1]["content"][:LOGGED_CHARACTERS])
        exchange = self._turns.add(name, context, turn, message, reply.answer)
        if exchange and not request.session_done:
            self._turns.expect_answer(exchange, only_choice=request.n == 1)

    async def _stream(
        self,
        http: web.Request,
        order: Order,
        heading: Json,
        chunks: asyncio.Queue[Json | None],
        sampling: asyncio.Task[list[Reply]],
    ) -> web.StreamResponse:
        def events(choices: list[Json]) -> bytes:
            return b"".join(_event(heading | {"choices": [choice]}) for choice in choices)

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        await response.prepare(http)
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        await response.write(events([{"index": index, **opening} for index in range(order.request.n)]))
        while (chunk := await chunks.get()) is not None:
            await response.write(events([chunk]))
        try:
            replies = await sampling
        except ApiError as error:
            ending = _event(error.body)
        else:
            ending = events([chunk for reply in replies for chunk in reply.last_chunks()])
            if order.request.stream_options.include_usage:
                ending += _event(heading | {"choices": [], **_usage(order, replies)})
        await response.write_eof(ending + b"data: [DONE]\n\n")
        return response


def _usage(order: Order, replies: list[Reply]) -> Json:
    prompt, sampled = len(order.prompt_ids), sum(len(reply.sampled.ids) for reply in replies)
    return {
        "system_fingerprint": f"policy-{replies[0].sampled.versions[0]}",
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }
