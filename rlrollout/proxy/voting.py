"""Judges that are language models: several samples vote on a score, and offer hints."""

import asyncio
import itertools
import re
from abc import abstractmethod
from collections import Counter
from typing import TYPE_CHECKING

from rlrollout.addresses import read_secret, side_client, without_secret
from rlrollout.config.environments import ProxyConfig
from rlrollout.errors import RunError, describe
from rlrollout.proxy.judges import Judge, Verdict
from rlrollout.types import Message, Policy, Request, Stream

if TYPE_CHECKING:
    from rlrollout.model.chat import Chat

_SCORING = r"""You are shown an assistant's reply, and the message that came after it.
Use that message to rate the reply.
Give 1 if the work moved on, the user was pleased, or a tool ran as intended.
Give -1 if the user corrected the reply, asked again or rephrased, or if the reply caused an error.
Give 0 if the message does not show either.
Explain in a sentence, then end with \boxed{1}, \boxed{-1} or \boxed{0}."""

_HINTING = r"""You are shown an assistant's reply, and the message that came after it.
Does that message show how the reply could have been better?
What a tool returned is not something that the assistant should have known beforehand.
If it does, write \boxed{1}, and then one to three sentences of advice between [HINT_START] and [HINT_END].
If it does not, write \boxed{-1}."""

_VOTE = re.compile(r"\\boxed\{([^{}]*)\}")
_HINT = re.compile(r"\[HINT_START\]((?:(?!\[HINT_START\]).)*?)\[HINT_END\]", re.DOTALL)
_SHORTEST_HINT = 11
_SHOWN_CHARACTERS = 6000


def read_vote(text: str) -> int | None:
    boxed = _VOTE.findall(text)
    return {"1": 1, "+1": 1, "-1": -1, "0": 0}.get(boxed[-1].strip()) if boxed else None


def plurality(votes: list[int | None]) -> float:
    (winner, most), *others = Counter(vote for vote in votes if vote is not None).most_common()
    return 0.0 if others and others[0][1] == most else float(winner)


def best_hint(answers: list[str]) -> str | None:
    offered = (found[-1].strip() for text in answers if read_vote(text) == 1 and (found := _HINT.findall(text)))
    return max((hint for hint in offered if len(hint) >= _SHORTEST_HINT), key=len, default=None)


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


class VotingJudge(Judge):
    def __init__(self, config: ProxyConfig) -> None:
        self.config = config

    @abstractmethod
    async def ask(self, messages: list[Message]) -> str: ...

    async def judge(self, messages: list[Message], reply: str, next_state: Message) -> Verdict:
        case = f"# Reply\n{_shortened(reply)}\n\n# Next message, from the {next_state['role']}\n"
        case += _shortened(next_state["content"])
        verdict = Verdict()
        if self.config.method != "opd":
            verdict.votes = list(map(read_vote, await self._poll(_SCORING, case)))
            verdict.score = plurality(verdict.votes)
        if self.config.method != "rl":
            verdict.hint = best_hint(await self._poll(_HINTING, case))
        return verdict

    async def _poll(self, instructions: str, case: str) -> list[str]:
        """At least one of the answers holds a vote. A query that failed gives an empty one."""
        question = [{"role": "system", "content": instructions}, {"role": "user", "content": case}]
        asking = (self.ask(question) for _ in range(self.config.judge_votes))
        outcomes = await asyncio.gather(*asking, return_exceptions=True)
        answers = [outcome if isinstance(outcome, str) else "" for outcome in outcomes]
        if all(read_vote(answer) is None for answer in answers):
            errors = (describe(outcome) for outcome in outcomes if isinstance(outcome, BaseException))
            advice = "Choose a stronger env.judge, or raise env.judge_max_tokens"
            raise RunError(next(errors, rf"none of its answers held a vote such as \boxed{{1}}. {advice}"))
        return answers


class LocalJudge(VotingJudge):
    def __init__(self, config: ProxyConfig, chat: "Chat", policy: Policy, context_limit: int, seed: int) -> None:
        super().__init__(config)
        self._chat, self._policy, self._context_limit = chat, policy, context_limit
        self._seeds = ((seed, Stream.JUDGING, number) for number in itertools.count())

    async def ask(self, messages: list[Message]) -> str:
        ids = await asyncio.to_thread(self._chat.encode_conversation, messages, None)
        if (room := min(self.config.judge_max_tokens, self._context_limit - len(ids))) < 1:
            raise RunError("the reply and the next message do not fit its context")
        answer = await self._policy.generate(Request(ids, room, self.config.judge_temperature, next(self._seeds)))
        return self._chat.decode_reply(answer.ids)


class RemoteJudge(VotingJudge):
    def __init__(self, config: ProxyConfig) -> None:
        super().__init__(config)
        assert config.judge_url
        self._key = read_secret("env.judge_key_variable", config.judge_key_variable)
        self._client = side_client(config.judge_url, self._key)

    async def ask(self, messages: list[Message]) -> str:
        config = self.config
        try:
            async with asyncio.timeout(config.judge_timeout):
                answer = await self._client.chat.completions.create(
                    model=str(config.judge_model),
                    messages=messages,  # type: ignore[arg-type]
                    temperature=config.judge_temperature,
                    max_completion_tokens=config.judge_max_tokens,
                )
            return answer.choices[0].message.content or ""
        except TimeoutError:
            raise RunError(f"it took more than env.judge_timeout, {config.judge_timeout:g} s") from None
        except Exception as error:
            raise RunError(without_secret(describe(error), self._key)[:300]) from None

    async def close(self) -> None:
        await self._client.close()
