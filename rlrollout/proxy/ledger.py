"""Writes down every served turn and every score, and counts how each turn ended."""

import time
from collections import Counter
from dataclasses import asdict, replace

from rlrollout.envs.tasks import digest
from rlrollout.proxy.conversations import Exchange
from rlrollout.proxy.judges import Verdict
from rlrollout.store.conversation_log import ConversationLog
from rlrollout.types import Episode, Json, Message, Status

ENDINGS: tuple[Status, ...] = ("trained", "filtered", "failed")


class Ledger:
    def __init__(self, log: ConversationLog, record: bool, step: int) -> None:
        self.step = step + 1  # the one that the next settled turn belongs to
        self.closed: Counter[str] = Counter()  # endings, in the steps before it
        self._log, self._record = log, record
        self._sums: Counter[str] = Counter()
        self._rewards = 0.0
        self._filtered: Counter[str] = Counter()

    def served(self, exchange: Exchange) -> None:
        context = exchange.context
        text = {"messages": context.messages[context.first_new :], "reply": exchange.reply}
        version = {"policy_version": exchange.group.episodes[0].policy_version}
        self._log.add_conversation(self._heading(exchange) | version | (text if self._record else {}))

    def judged(self, exchange: Exchange, source: str, verdict: Verdict | None, next_state: Message | None) -> None:
        """With no verdict, the judge failed."""
        line = self._heading(exchange) | {"source": source, "failed": verdict is None} | asdict(verdict or Verdict())
        text = {"next_state": next_state} if self._record else {"hint": None}
        self._log.add_score(line | {"hinted": bool(line["hint"])} | text)

    def settled(self, episode: Episode) -> None:
        scored = episode.reward is not None
        self._sums.update({episode.status: 1, "scored": scored, "successes": episode.success})
        self._sums.update(tokens=episode.sampled_tokens, truncated=scored and episode.truncated)
        self._rewards += episode.reward or 0.0
        if episode.status == "filtered":
            self._filtered[str(episode.reason)] += 1
        self.write(episode)

    def write(self, episode: Episode) -> None:
        self._log.add_episode({"step": self.step, **self.recordable(episode).to_json()})

    def recordable(self, episode: Episode) -> Episode:
        if self._record:
            return episode
        blank: Json = {"prompt": "", "text": "", "prompt_ids": [], "completion_ids": [], "logprobs": []}
        turns = [replace(turn, **blank, drawn_logprobs=None, teacher_prompt_ids=None) for turn in episode.turns]
        reason = episode.reason and episode.reason.partition(": ")[0]  # an error's own words may quote the client
        return replace(episode, turns=turns, last_observation=None, reason=reason)

    def counts(self, pending: int) -> dict[str, int]:
        endings: dict[str, int] = {status: self.closed[status] + self._sums[status] for status in ENDINGS}
        return {"started": sum(endings.values()) + pending, **endings, "pending": pending}

    def close_step(self) -> Json:
        """Figures for all the turns that were settled in it."""
        self._log.close_step(self.step)
        sums, endings = self._sums, {status: self._sums[status] for status in ENDINGS}
        figures = {
            "reward_mean": self._rewards / sums["scored"],
            "success_rate": sums["successes"] / sums["scored"],
            "truncated_share": sums["truncated"] / sums["scored"],
            "useful_group_share": sums["trained"] / sum(endings.values()),
            "tokens_sampled": sums["tokens"],
            "episodes": sum(endings.values()),
            "episodes_failed": sums["failed"],
            "filtered": dict(self._filtered),
        }
        self.closed.update(endings)
        self.step, self._sums, self._rewards, self._filtered = self.step + 1, Counter(), 0.0, Counter()
        return figures

    def _heading(self, exchange: Exchange) -> Json:
        context = exchange.context
        conversation = context.conversation if self._record else digest(context.conversation)
        return {"id": exchange.id, "conversation": conversation, "turn": context.number, "time": time.time()}
