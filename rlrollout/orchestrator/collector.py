"""Keeps the rollout workers busy with the curriculum's tasks, and accounts for every episode that they start."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable

from rlrollout.buffer.group_buffer import GroupBuffer
from rlrollout.config.schema import Config
from rlrollout.curriculum.base import Curriculum
from rlrollout.orchestrator.health import Health
from rlrollout.orchestrator.metrics import step_metrics
from rlrollout.orchestrator.progress import Progress
from rlrollout.types import Group, Json

_FULL_SHARE = 0.6


class Collector:
    def __init__(
        self,
        config: Config,
        curriculum: Curriculum,
        play: Callable[[Group], Awaitable[None]],
        health: Health,
        progress: Progress,
        sampler_seconds: Callable[[], float] | None,
    ) -> None:
        """`sampler_seconds` tells how long the sampler has worked, if it can work while the learner does."""
        self._sampler_seconds, self._distils = sampler_seconds, config.distils
        self._stretch_began = 0.0, 0.0  # the clock and the sampler's seconds, when groups last began after a rest
        self._sampler_was_full = True  # during the last such stretch
        self.curriculum, self.health = curriculum, health
        self._rollout, self._play, self._progress = config.rollout, play, progress
        self._buffer = GroupBuffer(config.rollout, config.run.steps)
        self._playing: dict[int, tuple[Group, asyncio.Task[None]]] = {}
        self._replays: deque[tuple[int, int]] = deque()  # group id, task number
        self._recorded: set[int] = set()  # replays whose first result the curriculum has had
        self._batch: list[Group] = []
        self._unreported: list[Group] = []
        self._counts: Counter[str] = Counter()
        self._next_id = self._sampler_version = self._next_version = 0
        self.queue_depth = 0  # finished groups that were waiting when the last batch was taken
        self._open = False
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None

    async def start(self) -> None:
        pass

    async def next_batch(self, version: int, sampler_version: int) -> list[Group]:
        """Raises `Mastered` or `RunError` when the groups show that no batch is coming."""
        self._next_version, self._sampler_version, self._open = version, sampler_version, True
        while True:
            if self._failure:
                raise self._failure
            depth = len(self._buffer.ready)
            if batch := self._buffer.take(version):
                self._batch, self.queue_depth, self._next_version = batch, depth, version + 1
                # Groups that wait for the learner make a fuller decode batch. That beats an overlap, unless
                # their time goes to environments and rewards, which cost the device nothing.
                if self._playing or not self._sampler_was_full:
                    self._admit()
                self._progress.groups_ready = len(self._buffer.ready)
                return batch
            self.health.raise_if_fruitless(self.curriculum.promote)
            self._admit()
            self._changed.clear()
            await self._changed.wait()

    def settle_batch(self, failure: str | None = None) -> None:
        for group in self._batch:
            group.settle("failed" if failure else "trained", failure)
            self._count(group)
        self._batch = []

    def report(self, batch: list[Group], trained_version: int) -> tuple[Json, list[Group]]:
        """On the groups that were trained, filtered or failed since the last report."""
        groups, self._unreported = sorted(self._unreported, key=lambda group: group.id), []
        metrics = step_metrics(groups, batch, trained_version) | {"queue_depth": self.queue_depth}
        return metrics | ({"curriculum": stats} if (stats := self.curriculum.stats()) else {}), groups

    def counts(self) -> dict[str, int]:
        pending = sum(len(group.episodes) for group in self._pending())
        return {**{key: self._counts[key] for key in ("started", "trained", "filtered", "failed")}, "pending": pending}

    async def halt(self) -> None:
        self._open = False
        tasks = [task for _, task in self._playing.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def leftovers(self) -> list[Group]:
        """After `halt`: every group that no step has reported."""
        pending = [self._load(group.to_json()) for group in self._pending()]
        for episode in (episode for group in pending for episode in group.episodes):
            episode.status, episode.reason = "pending", "the run ended first"
        return sorted([*self._unreported, *pending], key=lambda group: group.id)

    def state(self) -> Json:
        unfinished = [*((group.id, group.task_number) for group in self._buffer.running), *self._replays]
        return {
            "counts": self.counts(),
            "next_group": self._next_id,
            "discarded": self._buffer.discarded,
            "curriculum": self.curriculum.state(),
            "ready": [group.to_json() for group in (*self._batch, *self._buffer.ready)],
            "unfinished": [{"id": group_id, "task": number} for group_id, number in unfinished],
            "unreported": [group.to_json() for group in self._unreported],
            "streak": [group.to_json() for group in self.health.streak] if not self.health.fruitless else [],
        }

    def restore(self, state: Json, keep_ready: bool) -> None:
        """Unfinished groups are played again, and so are finished ones unless `keep_ready`. Each counts once."""
        self.curriculum.restore(state["curriculum"])
        self._next_id, self._buffer.discarded = state["next_group"], state["discarded"]
        self._counts = Counter(state["counts"])
        self._counts["started"] -= self._counts.pop("pending")
        self._unreported = list(map(self._load, state["unreported"]))
        if self._next_id:
            self.health.take_up(list(map(self._load, state.get("streak", []))) if keep_ready else [])
        again = state["unfinished"] + ([] if keep_ready else state["ready"])
        self._recorded = {each["id"] for each in state["ready"]}
        self._replays = deque(sorted((each["id"], each["task"]) for each in again))
        for group in map(self._load, state["ready"] if keep_ready else []):
            self._buffer.admit(group, min(episode.policy_version or 0 for episode in group.scored))
            self._buffer.finish(group)
            self._counts["started"] += len(group.episodes)

    def _load(self, record: Json) -> Group:
        return Group.from_json(record, self.curriculum.tasks)

    def _pending(self) -> list[Group]:
        return [*self._batch, *self._buffer.ready, *self._buffer.running]

    def _admit(self) -> None:
        # In lock-step, groups start and are judged in waves, so that timing decides nothing.
        held_back = self._rollout.max_staleness == 0 and self._playing
        if self._open and not held_back and not self.health.fruitless:
            for _ in range(self._buffer.free_places(self._sampler_version, self._next_version)):
                self._start(self._new_group())
        self._progress.groups_ready, self._progress.groups_running = len(self._buffer.ready), len(self._playing)

    def _new_group(self) -> Group:
        if self._replays:
            group_id, number = self._replays.popleft()
            if group_id not in self._recorded:
                self.curriculum.mark_in_flight(number)
        else:
            group_id, number = self._next_id, self.curriculum.next_task()
            self._next_id += 1
        return Group.of(group_id, self.curriculum.tasks[number], self._rollout.group_size, number)

    def _start(self, group: Group) -> None:
        if not self._playing and self._sampler_seconds:
            self._stretch_began = time.monotonic(), self._sampler_seconds()
        task = asyncio.ensure_future(self._play(self._enter(group)))
        task.add_done_callback(self._collect)
        self._playing[group.id] = group, task

    def _enter(self, group: Group) -> Group:
        self._buffer.admit(group, self._sampler_version)
        self._counts["started"] += len(group.episodes)
        return group

    def _collect(self, ended: asyncio.Task[None]) -> None:
        if ended.cancelled():
            return
        self._changed.set()
        self._failure = self._failure or ended.exception()
        done = [group for group, task in self._playing.values() if task.done()]
        if self._failure or not self._open or (self._rollout.max_staleness == 0 and len(done) < len(self._playing)):
            return
        for group in done:
            if error := self._playing[group.id][1].exception():
                self._failure = error
                return
            del self._playing[group.id]
            self._judge(group)
        if not self._playing and self._sampler_seconds:
            clock, worked = self._stretch_began
            self._sampler_was_full = self._sampler_seconds() - worked > _FULL_SHARE * (time.monotonic() - clock)
        self._admit()

    def _judge(self, group: Group) -> None:
        useful = group.teaches(self._distils)
        self.health.observe_group(group, useful)
        if group.id not in self._recorded:
            self.curriculum.record(group.task_number, [episode.success for episode in group.scored], useful)
        self._progress.recent_groups.append((group.task.id, group.episodes))
        if useful:
            self._buffer.finish(group)
        else:
            self._filter(group, "equal rewards" if len(group.scored) > 1 else "no other member was scored")

    def _filter(self, group: Group, reason: str) -> None:
        group.settle("filtered", reason)
        self._buffer.discard(group)
        self._count(group)

    def _count(self, group: Group) -> None:
        self._counts.update(episode.status for episode in group.episodes)
        self._unreported.append(group)
