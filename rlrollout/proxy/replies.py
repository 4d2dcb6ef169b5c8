"""Samples one choice of a chat completion, and gives it the shapes that OpenAI's clients read."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from rlrollout.model.chat import Chat
from rlrollout.model.tool_calls import read_calls
from rlrollout.proxy.requests import ChatRequest
from rlrollout.proxy.text import GrowingText, before_calls, has_tagged_call
from rlrollout.types import Completion, Json, Message, Policy, Request, Serving, ToolCall, Turn

# The sampler sets aside room for all that a request may write, so a long limit is asked for in pieces.
_TOKENS_IN_A_PIECE = 256


@dataclass(frozen=True)
class Order:
    """A request, with everything that the run decides filled in."""

    request: ChatRequest
    prompt_ids: list[int]
    tools: list[Json] | None
    max_new_tokens: int
    policy_temperature: float
    seed: tuple[int, ...]

    @property
    def temperature(self) -> float:
        return self.policy_temperature if self.request.temperature is None else self.request.temperature


class Reply:
    def __init__(self, chat: Chat, order: Order, index: int, send: Callable[[Json], None] | None) -> None:
        """`send` is given each chunk's choice, if the client wants a stream."""
        self.index, self.sampled = index, Completion()
        self.calls: tuple[ToolCall, ...] = ()
        self._chat, self._order, self._send = chat, order, send
        self._text = GrowingText(chat.decode, order.request.stop, chat.decode(order.prompt_ids[-4:]))
        self._stepwise = bool(send or order.request.stop)
        self._piece_start = self._sent_tokens = 0
        self._sent = {"reasoning_content": 0, "content": 0}

    async def sample(self, policy: Policy) -> None:
        order, request, sampled = self._order, self._order.request, self.sampled
        alternatives = request.top_logprobs if request.logprobs else 0
        serving = Serving(order.policy_temperature, request.top_p, alternatives, self._hear if self._stepwise else None)
        key = id(self) if order.max_new_tokens > _TOKENS_IN_A_PIECE else None
        try:
            while not self._ended and (left := order.max_new_tokens - len(sampled.ids)):
                self._piece_start = len(sampled.ids)
                seed, size = (*order.seed, self.index, self._piece_start), min(left, _TOKENS_IN_A_PIECE)
                piece = Request(order.prompt_ids + sampled.ids, size, order.temperature, seed, key, serving)
                self._take(await policy.generate(piece))
        finally:
            if key:
                policy.end(key)
        if not self._text.stopped:
            self._text.add([] if self._stepwise else self._spoken_ids, last=True)
        if order.tools:  # bare JSON is a call only if it names a tool that was offered
            offered, tagged = {tool["function"]["name"] for tool in order.tools}, has_tagged_call(self.answer)
            calls = read_calls(self.answer, order.tools) or ()
            self.calls = tuple(call for call in calls if tagged or call.name in offered)

    @property
    def answer(self) -> str:
        """All but the reasoning, with any tool calls as the model wrote them."""
        return self._text.parts()[1]

    def message(self) -> Message:
        reasoning, answer = self._text.parts()
        message: Message = {"role": "assistant", "content": answer}
        if reasoning:
            message["reasoning_content"] = reasoning
        if self.calls:
            message["content"] = before_calls(answer) if before_calls(answer).strip() else None
            message["tool_calls"] = list(map(_call_entry, self.calls))
        return message

    def choice(self) -> Json:
        ending = {"logprobs": self._logprobs(), "finish_reason": self._finish_reason}
        return {"index": self.index, "message": self.message(), **ending}

    def last_chunks(self) -> list[Json]:
        message = self.message()
        delta = self._unsent(message)
        if calls := message.get("tool_calls"):
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        rest = self._chunk(delta)
        ending = {"index": self.index, "delta": {}, "logprobs": None, "finish_reason": self._finish_reason}
        return [rest, ending] if delta or (rest["logprobs"] or {}).get("content") else [ending]

    def turn(self, shown: str) -> Turn:
        sampled = self.sampled
        drawn = sampled.logprobs if self._order.temperature else [0.0] * len(sampled.ids)
        own = sampled.policy_logprobs
        turn = Turn(shown, self._text.text, self._order.prompt_ids, sampled.ids, own, sampled.versions)
        turn.truncated, turn.drawn_logprobs = not self._ended, None if drawn == own else drawn
        return turn

    @property
    def _spoken_ids(self) -> list[int]:
        ids = self.sampled.ids
        return ids[:-1] if ids and ids[-1] in self._chat.stop_ids else ids

    @property
    def _ended(self) -> bool:
        return self._text.stopped or len(self._spoken_ids) < len(self.sampled.ids)

    @property
    def _finish_reason(self) -> str:
        return "length" if not self._ended else "tool_calls" if self.calls else "stop"

    def _take(self, piece: Completion) -> bool:
        """Takes over the piece's new tokens, as far as a stop text. Returns whether there were any."""
        first, last = len(self.sampled.ids) - self._piece_start, len(piece.ids)
        if self._text.stopped or first == last:
            return False
        for place in range(first, last) if self._stepwise else ():
            if piece.ids[place] not in self._chat.stop_ids:
                self._text.add([piece.ids[place]])
            if self._text.stopped:
                last = place + 1
                break
        for name in ("ids", "logprobs", "versions", "policy_logprobs", "alternatives"):
            getattr(self.sampled, name).extend(getattr(piece, name)[first:last])
        return True

    def _hear(self, piece: Completion) -> bool:
        if self._take(piece) and self._send:
            reasoning, answer = self._text.settled_parts(may_call=bool(self._order.tools))
            if delta := self._unsent({"reasoning_content": reasoning, "content": answer}):
                self._send(self._chunk(delta))
        return self._text.stopped

    def _unsent(self, message: Message) -> Json:
        delta = {name: new for name, sent in self._sent.items() if (new := (message.get(name) or "")[sent:])}
        for name, new in delta.items():
            self._sent[name] += len(new)
        return delta

    def _chunk(self, delta: Json) -> Json:
        chunk = {"index": self.index, "delta": delta, "logprobs": self._logprobs(), "finish_reason": None}
        self._sent_tokens = len(self.sampled.ids)
        return chunk

    def _logprobs(self) -> Json | None:
        if not self._order.request.logprobs:
            return None
        sampled, entries = self.sampled, []
        for place in range(self._sent_tokens, len(self._spoken_ids)):
            others = [self._token(*each) for each in sampled.alternatives[place]] if sampled.alternatives else []
            entries.append(self._token(sampled.ids[place], sampled.policy_logprobs[place]) | {"top_logprobs": others})
        return {"content": entries}

    def _token(self, token: int, logprob: float) -> Json:
        text = self._chat.token_text(token)
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}


def _call_entry(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    # Nine letters or digits: the client sends it back, and some templates insist on that.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}
