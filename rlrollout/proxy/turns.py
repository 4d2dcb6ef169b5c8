"""A served turn's way to the learner: it waits for feedback, for the judge, and for a batch. Each wait is bounded."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from rlrollout.config.environments import ProxyConfig
from rlrollout.config.schema import Config
from rlrollout.errors import InputError, RlrolloutError, describe
from rlrollout.model.chat import MOST_CHARACTERS_A_TOKEN, Chat
from rlrollout.proxy.conversations import Context, Conversations, Exchange
from rlrollout.proxy.judges import Judge, Verdict
from rlrollout.proxy.ledger import Ledger
from rlrollout.proxy.waiting import Waiting
from rlrollout.types import LOGGED_CHARACTERS, Episode, Group, Json, Message, Status, Task, Turn

_SWEEP_SECONDS = 1.0


def with_hint(messages: list[Message], hint: str) -> list[Message]:
    place = max((place for place, each in enumerate(messages) if each["role"] == "user"), default=len(messages) - 1)
    hinted = messages[place] | {"content": f"{messages[place]['content']}\n\nHint: {hint}"}
    return [*messages[:place], hinted, *messages[place + 1 :]]


class Turns:
    def __init__(
        self, config: Config, chat: Chat, judge: Judge | None, ledger: Ledger, observe: Callable[[Group], None]
    ) -> None:
        """`observe` is shown each turn once it is judged."""
        assert isinstance(config.env, ProxyConfig)
        self.paused, self.next_id, self.queue_depth = False, 0, 0
        self._config, self._env, self._chat, self._judge = config, config.env, chat, judge
        self._ledger, self._observe = ledger, observe
        self._conversations = Conversations(config.env.max_open_turns)
        # A pending turn is in one of these four, oldest first.
        self._open = Waiting(config.env.max_open_turns, config.env.feedback_timeout)
        self._judging: dict[str, Exchange] = {}
        self._ready: dict[str, Exchange | Group] = {}  # a bare group is from before a restart
        self._batch: list[Group] = []
        # These have ended untrained. Feedback from outside starts one again, as a further episode.
        self._passed_over = Waiting(config.env.max_open_turns, config.env.feedback_timeout)
        self._judgements: set[asyncio.Task[None]] = set()
        self._judges_free = asyncio.Semaphore(config.env.judge_workers)
        self._changed, self._halted = asyncio.Event(), False
        self._failure: BaseException | None = None

    def hear(self, context: Context) -> None:
        """A request has come, and may be the answer to a reply."""
        exchange = self._conversations.answered_by(context)
        if exchange is None or self._judge is None or self._halted:
            return
        self._open.remove(exchange.id)
        if len(self._judgements) >= self._env.max_queued_turns:
            self._pass_over(exchange, "filtered", "the judge was behind")
            return
        next_state = context.next_state()
        assert next_state
        self._judging[exchange.id] = exchange
        self._judgements.add(task := asyncio.create_task(self._ask_judge(self._judge, exchange, next_state)))
        task.add_done_callback(self._judgement_ended)

    def add(self, name: str, context: Context, turn: Turn, reply: Message, answer: str) -> Exchange | None:
        """A reply that its client is about to have in full."""
        if self._halted:
            return None
        episode = Episode(name, self.next_id, 0, [turn], truncated=turn.truncated)
        exchange = Exchange(name, context, reply, answer, Group(self.next_id, Task(name, ""), [episode]))
        self.next_id += 1
        self._open.add(exchange)
        self._ledger.served(exchange)
        self._sweep()
        return exchange

    def expect_answer(self, exchange: Exchange, *, only_choice: bool) -> None:
        self._conversations.expect_answer(exchange, only_choice=only_choice)

    async def give(self, name: str, given: Verdict) -> bool:
        """Feedback from outside, which outranks the judge's. False if it is too late for the turn."""
        if not (given.hint and self._config.distils) and not (given.score is not None and self._config.reward_weight):
            raise InputError(f"env.method is {self._env.method}, which cannot use this feedback")
        exchange = self._addressed(name)
        teacher_ids = await self._teacher_prompt(exchange, given.hint) if exchange else None
        if not (exchange := self._addressed(name)):
            return False
        if given.hint and self._config.distils and not teacher_ids:
            raise InputError("with this hint, the conversation does not fit the model's context")
        self._conversations.forget(exchange)
        self._open.remove(name), self._passed_over.remove(name)
        self._judging.pop(name, None), self._ready.pop(name, None)
        self._ledger.judged(exchange, "feedback", given, None)
        (episode,) = exchange.group.episodes
        episode.status, episode.reason = "pending", None
        score = episode.reward if given.score is None else given.score
        self._accept(exchange, score, teacher_ids or episode.turns[0].teacher_prompt_ids)
        return True

    def pause(self, paused: bool) -> None:
        self.paused = paused
        self._changed.set()

    def fail(self, error: BaseException) -> None:
        """Ends the run."""
        self._failure = self._failure or error
        self._changed.set()

    async def next_batch(self, version: int, sampler_version: int) -> list[Group]:
        rollout = self._config.rollout
        while True:
            if self._failure:
                raise self._failure
            self._sweep()
            for name, group in [(name, _group(each)) for name, each in self._ready.items()]:
                if version - (group.episodes[0].policy_version or 0) > rollout.max_staleness:
                    del self._ready[name]
                    self._settle(group, "filtered", "too old")
            if not self.paused and len(self._ready) >= rollout.groups_per_step:
                # The newest, or a learner that is behind would train only on turns at the bound.
                self.queue_depth, names = len(self._ready), list(islice(reversed(self._ready), rollout.groups_per_step))
                self._batch = [_group(self._ready.pop(name)) for name in reversed(names)]
                return self._batch
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _SWEEP_SECONDS)

    def settle_batch(self, failure: str | None = None) -> None:
        batch, self._batch = self._batch, []
        for group in batch:
            self._settle(group, "failed" if failure else "trained", failure)

    def carry_over(self, record: Json, version: int, usable: bool) -> None:
        """A turn that no step had covered when the run last ended."""
        episode = Episode.from_json({key: value for key, value in record.items() if key != "step"})
        group = Group(episode.group, Task(episode.task_id, ""), [episode])
        self.next_id = max(self.next_id, episode.group + 1)
        if episode.status != "pending":
            self._ledger.settled(episode)
        elif (
            usable
            and episode.reward is not None
            and episode.sampled_tokens
            and max(episode.turns[0].versions) <= version
        ):
            self._ready[episode.task_id] = group
        else:
            self._settle(group, "filtered", "the run restarted")

    def counts(self) -> dict[str, int]:
        return self._ledger.counts(len(self._open.by_id) + len(self._judging) + len(self._ready) + len(self._batch))

    def status(self) -> Json:
        waiting = {"feedback": len(self._open.by_id), "judge": len(self._judging), "learner": len(self._ready)}
        return {"paused": self.paused, "step": self._ledger.step - 1, "turns": self.counts(), "waiting_for": waiting}

    async def halt(self) -> None:
        """Nothing changes after this."""
        self._halted = True
        for task in self._judgements:
            task.cancel()
        await asyncio.gather(*self._judgements, return_exceptions=True)

    def write_pending(self) -> None:
        for each in (*self._batch, *self._ready.values(), *self._judging.values(), *self._open.by_id.values()):
            episode = _group(each).episodes[0]
            episode.reason = "the run ended first"
            self._ledger.write(episode)

    def _addressed(self, name: str) -> Exchange | None:
        stages = (self._open.by_id, self._judging, self._ready, self._passed_over.by_id)
        found = next(filter(None, (stage.get(name) for stage in stages)), None)
        return found if isinstance(found, Exchange) and not self._halted else None

    def _sweep(self) -> None:
        self._passed_over.remove_overdue()
        for exchange in self._open.remove_overdue():
            self._conversations.forget(exchange)
            self._settle(exchange.group, "filtered", "no feedback")

    async def _ask_judge(self, judge: Judge, exchange: Exchange, next_state: Message) -> None:
        verdict, teacher_ids, failure = None, None, ""
        try:
            async with self._judges_free:
                verdict = await judge.judge(exchange.context.messages, exchange.answer, next_state)
            teacher_ids = await self._teacher_prompt(exchange, verdict.hint)
        except (RlrolloutError, OSError) as error:
            verdict, failure = None, f"The judge failed: {describe(error)}"
        if self._judging.pop(exchange.id, None) is None:  # feedback from outside came first
            return
        self._ledger.judged(exchange, "judge", verdict, next_state)
        exchange.group.episodes[0].last_observation = next_state["content"][:LOGGED_CHARACTERS]
        if verdict:
            self._accept(exchange, verdict.score, teacher_ids)
        else:
            self._pass_over(exchange, "failed", failure)
            self._observe(exchange.group)

    def _judgement_ended(self, task: asyncio.Task[None]) -> None:
        self._judgements.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    async def _teacher_prompt(self, exchange: Exchange, hint: str | None) -> list[int] | None:
        """None without a hint that fits the context."""
        context, room = exchange.context, self._chat.context_limit - exchange.group.episodes[0].sampled_tokens
        if not (hint and self._config.distils) or len(hint) > room * MOST_CHARACTERS_A_TOKEN:
            return None
        ids = await asyncio.to_thread(self._chat.encode_conversation, with_hint(context.messages, hint), context.tools)
        return ids if len(ids) <= room else None

    def _accept(self, exchange: Exchange, score: float | None, teacher_ids: list[int] | None) -> None:
        (episode,) = exchange.group.episodes
        episode.reward = 0.0 if score is None and teacher_ids else score
        episode.success = score is not None and score >= self._env.success_threshold
        episode.turns[0].teacher_prompt_ids = teacher_ids
        self._observe(exchange.group)
        if not teacher_ids and not (score and self._config.reward_weight):
            self._pass_over(exchange, "filtered", "no hint" if self._env.method == "opd" else "a neutral score")
            return
        self._ready[exchange.id] = exchange
        if len(self._ready) > self._env.max_queued_turns:
            self._settle(_group(self._ready.pop(next(iter(self._ready)))), "filtered", "the learner was behind")
        self._changed.set()

    def _pass_over(self, exchange: Exchange, status: Status, reason: str) -> None:
        self._settle(exchange.group, status, reason)
        self._passed_over.add(exchange)

    def _settle(self, group: Group, status: Status, reason: str | None) -> None:
        (episode,) = group.episodes
        episode.status, episode.reason = status, reason
        self._ledger.settled(episode)


def _group(entry: Exchange | Group) -> Group:
    return entry.group if isinstance(entry, Exchange) else entry
