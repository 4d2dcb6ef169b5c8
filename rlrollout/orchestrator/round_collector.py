"""A language model's batches by a budget of steps, in place of a number of groups."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from rlrollout.batches import Batch, Sampled
from rlrollout.envs.slots import all_or_none
from rlrollout.errors import RunError
from rlrollout.orchestrator.collector import Collector
from rlrollout.orchestrator.crew import Member
from rlrollout.orchestrator.rounds import Rounds
from rlrollout.types import Group, Json


class RoundCollector(Collector):
    """In a round, each worker plays `groups_per_step` groups. Only useful groups count toward the budget."""

    def __init__(
        self, rounds: Rounds[Any], play_on: Callable[[Member[Any], Group], Awaitable[None]], *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self._rounds, self._play_on, self._sampled = rounds, play_on, Sampled([], 0, 0)
        self._judged: set[int] = set()  # before the checkpoint that the run resumed from

    def restore(self, state: Json, keep_ready: bool) -> None:
        super().restore(state, keep_ready)
        if ready := self._buffer.ready:
            self._judged = {group.id for group in ready}
            self._rounds.waiting.append(Batch.of_groups(ready))

    async def next_batch(self, version: int, sampler_version: int) -> list[Group]:
        self._next_version, self._sampler_version, rollout = version, sampler_version, self._rollout
        oldest_next_time = version + 1 - rollout.max_staleness
        self._sampled = await self._rounds.sample(
            rollout, self._play_fragment, self._accept, carry_from=oldest_next_time
        )
        if not (batch := self._sampled.batch.groups):
            raise RunError(f"{self._sampled.shortfall} Raise rollout.deadline, or lower rollout.groups_per_step.")
        self.health.observe_shortfall(self._sampled.shortfall)
        self._buffer.remove(batch)
        self._batch, self.queue_depth = batch, sum(len(each.groups) for each in self._rounds.waiting)
        self._progress.groups_ready = self.queue_depth
        return batch

    def report(self, batch: list[Group], trained_version: int) -> tuple[Json, list[Group]]:
        metrics, groups = super().report(batch, trained_version)
        return metrics | self._sampled.step_metrics(), groups

    async def halt(self) -> None:
        await self._rounds.halt()

    async def _play_fragment(self, member: Member[Any], workers: int) -> Batch:
        groups = [self._enter(self._new_group()) for _ in range(self._rollout.groups_per_step)]
        self._progress.groups_running += len(groups)
        await all_or_none(self._play_on(member, group) for group in groups)
        self._progress.groups_running -= len(groups)
        return Batch.of_groups(groups)

    def _accept(self, fragment: Batch) -> Batch:
        too_old = self._next_version - fragment.version > self._rollout.max_staleness
        for group in fragment.groups:
            if group.id not in self._judged:
                self._judge(group)
            if too_old and group in self._buffer.ready:
                self._filter(group, "too old")
        self.health.raise_if_fruitless(self.curriculum.promote)
        ready = {group.id for group in self._buffer.ready}
        useful = Batch.of_groups([group for group in fragment.groups if group.id in ready])
        return replace(useful, episodes=fragment.episodes, worker=fragment.worker, seconds=fragment.seconds)
