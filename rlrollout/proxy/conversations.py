"""Works out which earlier reply a request answers. No tensors and no waiting here."""

import json
import time
import uuid
from dataclasses import dataclass, field
from itertools import takewhile

from rlrollout.envs.tasks import digest
from rlrollout.proxy.text import split_reasoning
from rlrollout.types import Group, Json, Message

_DISTINCTIVE_CHARACTERS = 32


def _gist(message: Message) -> str:
    """What survives a client's handling: it may trim a reply, drop its reasoning, and rename its calls."""
    text, calls = message.get("content") or "", message.get("tool_calls") or ()
    functions = [json.dumps(call["function"], sort_keys=True) for call in calls]
    return " ".join([*(split_reasoning(text)[1] if message["role"] == "assistant" else text).split(), *functions])


@dataclass(eq=False)
class Context:
    """A request that may be trained on."""

    caller: str  # a digest of everything that tells one client from another, the session included
    session: str | None
    messages: list[Message]
    tools: list[Json] | None
    conversation: str = ""
    number: int = 0  # of the turn
    first_new: int = 0  # the messages before it are in earlier turns' records

    def __post_init__(self) -> None:
        self.spoken = [message for message in self.messages if message["role"] != "system"]
        self.marks = [digest(f"{message['role']} {_gist(message)}") for message in self.spoken]
        self.system = digest(repr([message for message in self.messages if message["role"] == "system"]))
        roles = [message["role"] for message in self.spoken]
        replies = [place for place, role in enumerate(roles[:-1]) if role == "assistant"]
        self.last_reply = replies[-1] if replies else None
        self.conversation, self.number = self.session or uuid.uuid4().hex, len(replies) + 1

    def history(self, length: int | None = None) -> str:
        return digest(self.caller + "".join(self.marks[:length]))

    def next_state(self) -> Message | None:
        """The last message. The results of parallel calls count as one."""
        spoken = self.spoken[:-1] if self.spoken[-1:] and self.spoken[-1]["role"] == "assistant" else self.spoken
        if not spoken or spoken[-1]["role"] == "assistant":
            return None
        results = list(takewhile(lambda message: message["role"] == "tool", reversed(spoken)))[::-1]
        content = "\n".join(message["content"] for message in results or spoken[-1:])
        return {"role": spoken[-1]["role"], "content": content}


@dataclass(eq=False)
class Exchange:
    """A reply that was served, and may yet be trained on."""

    id: str
    context: Context
    reply: Message  # as a client would send it back
    answer: str  # as a judge sees it
    group: Group
    served: float = field(default_factory=time.monotonic)


class Conversations:
    def __init__(self, most_remembered: int) -> None:
        self._most_remembered = most_remembered
        self._by_history: dict[str, dict[Exchange, None]] = {}  # oldest first
        self._by_session: dict[str, Exchange] = {}  # the latest
        self._asked: dict[str, tuple[float, str, int]] = {}  # recent requests: when, the conversation and the turn
        self._quoted_whole: dict[str, None] = {}  # recent replies, so that none is taken for the start of another

    def expect_answer(self, exchange: Exchange, *, only_choice: bool) -> None:
        context = exchange.context
        self._by_history.setdefault(context.history(), {})[exchange] = None
        if context.session:
            self._by_session.pop(context.caller, None)
            if only_choice:
                self._by_session[context.caller] = exchange

    def forget(self, exchange: Exchange) -> None:
        context = exchange.context
        if alike := self._by_history.get(history := context.history()):
            alike.pop(exchange, None)
            if not alike:
                del self._by_history[history]
        if self._by_session.get(context.caller) is exchange:
            del self._by_session[context.caller]

    def answered_by(self, context: Context) -> Exchange | None:
        """Each reply is answered once. Also gives `context` its place in a conversation."""
        history = context.history()
        asked, conversation, number = self._asked.pop(history, (-1.0, "", 0))
        found = (self._by_reply(context, asked) or self._by_order(context)) if context.next_state() else None
        if found:
            self.forget(found)
            context.conversation, context.number = found.context.conversation, found.context.number + 1
            if (
                context.marks[: context.last_reply or 0] == found.context.marks
                and context.system == found.context.system
            ):
                context.first_new = len(found.context.messages) + 1
        elif conversation and (context.session or context.last_reply is not None):
            context.conversation, context.number = conversation, number
        self._remember(self._asked, history, (time.monotonic(), context.conversation, context.number))
        return found

    def _remember[Value](self, memory: dict[str, Value], key: str, value: Value) -> None:
        memory[key] = value
        if len(memory) > self._most_remembered:
            del memory[next(iter(memory))]

    def _by_reply(self, context: Context, asked: float) -> Exchange | None:
        """A request that was seen before is a retry, unless the reply that it quotes has been served again since."""
        if context.last_reply is None:
            return None
        quoted = _gist(context.spoken[context.last_reply])
        waiting = self._by_history.get(context.history(context.last_reply), {})
        gists = {exchange: _gist(exchange.reply) for exchange in waiting if exchange.served > asked}
        alike = [exchange for exchange in gists if exchange.context.system == context.system]
        whole = digest(context.history(context.last_reply) + quoted)
        if exact := [exchange for exchange in alike if gists[exchange] == quoted]:
            self._remember(self._quoted_whole, whole, None)
            return exact[-1]
        if whole in self._quoted_whole:
            return None
        # A shortened reply, or a system message with a clock in it, counts only where nothing else could be meant.
        loose = gists if context.session or len(quoted) >= _DISTINCTIVE_CHARACTERS else alike
        possible = [exchange for exchange in loose if quoted and gists[exchange].startswith(quoted)]
        return possible[0] if len(possible) == 1 else None

    def _by_order(self, context: Context) -> Exchange | None:
        """In a named session, whatever comes next answers the latest reply, unless it goes back before it."""
        if not (latest := self._by_session.get(context.caller)):
            return None
        before, kept = latest.context.marks, context.marks[:-1]
        repeated = context.marks == before[: len(context.marks)]
        edited = bool(kept) and kept == before[:-1][: len(kept)]
        continued = kept == before and context.spoken[-1]["role"] == "assistant"
        return None if repeated or edited or continued else latest
