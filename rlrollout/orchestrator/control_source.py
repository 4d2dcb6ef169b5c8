"""Gymnasium and PettingZoo environments as the loop's source of batches."""

import math
from collections import Counter
from dataclasses import replace
from itertools import count
from typing import Any

from rlrollout.batches import Batch, Sampled
from rlrollout.config.scaling import Budget
from rlrollout.config.schema import Config
from rlrollout.errors import RunError, WorkerLost
from rlrollout.orchestrator.control_worker import ControlWorker
from rlrollout.orchestrator.crew import Crew, Member
from rlrollout.orchestrator.health import Health
from rlrollout.orchestrator.metrics import mean, named_means
from rlrollout.orchestrator.progress import Progress
from rlrollout.orchestrator.rounds import Rounds
from rlrollout.types import Episode, Group, Json, Stream, Task

_FRAGMENT_WITHOUT_A_BUDGET = 128
_SHORTEST_SHARE = 16  # advantages look no further than a fragment's end


class ControlRounds(Rounds[ControlWorker]):
    """Also knows each worker's unfinished episodes, which fail if it is lost."""

    def __init__(self, config: Config, crew: Crew[ControlWorker], agents: int, stream: Stream) -> None:
        super().__init__(crew)
        self._config, self._agents, self._stream = config, agents, stream
        self.unfinished: dict[Member[ControlWorker], list[Episode]] = {}

    async def collect(self, budget: Budget, *arguments: Any, carry_from: int = 0) -> Sampled:
        async def play_fragment(member: Member[ControlWorker], workers: int) -> Batch:
            length = self._config.control.fragment_steps or self._even_share(budget, workers)
            try:
                fragment, self.unfinished[member] = await member.call(
                    ControlWorker.sample, self._stream, budget.random_actions, length, member.number
                )
            except WorkerLost:
                fragment = Batch()
            fragment.episodes += self.lost_episodes()
            return fragment

        return await self.sample(budget, play_fragment, *arguments, carry_from=carry_from)

    def _even_share(self, budget: Budget, workers: int) -> int:
        if not budget.steps:
            return _FRAGMENT_WITHOUT_A_BUDGET
        alone = budget.steps / ((self._config.env.pool_size or 1) * (self._agents if budget.agent_steps else 1))
        return math.ceil(max(alone / workers, min(alone, _SHORTEST_SHARE)))

    def lost_episodes(self) -> list[Episode]:
        episodes = []
        for member in [member for member in self.unfinished if member.lost]:
            for episode in self.unfinished.pop(member):
                episode.fail(str(member.lost))
                episode.extra["worker_lost"] = True
                episodes.append(episode)
        return episodes


class ControlSource:
    """An episode may span several steps of training. It is settled with the batch in which it ends."""

    def __init__(self, config: Config, rounds: ControlRounds, health: Health, progress: Progress) -> None:
        self._rollout, self._rounds, self._health, self._progress = config.rollout, rounds, health, progress
        self._counts: Counter[str] = Counter()
        self._unreported: list[Episode] = []
        self._sampled, self._ids = Sampled([], 0, 0), count()
        self._version = self._failed_in_a_row = self._env_steps = self._steps_too_old = 0

    def restore(self, state: Json, keep_ready: bool) -> None:
        """Environments cannot be saved, so episodes that no step has logged are forgotten."""
        self._counts, self._env_steps = Counter(state["logged"]), state["env_steps"]
        self._ids = count(self._counts.total())

    async def start(self) -> None:
        pass

    async def next_batch(self, version: int, sampler_version: int) -> Batch:
        self._version, oldest_next_time = version, version + 1 - self._rollout.max_staleness
        self._sampled = await self._rounds.collect(self._rollout, self._accept, carry_from=oldest_next_time)
        if not self._sampled.batch.env_steps:
            raise RunError(f"{self._sampled.shortfall} Raise rollout.deadline, or lower control.fragment_steps.")
        self._health.observe_shortfall(self._sampled.shortfall)
        return self._sampled.batch

    def settle_batch(self, failure: str | None = None) -> None:
        for episode in self._unreported:
            if episode.status == "pending":
                episode.status, episode.reason = "failed" if failure else "trained", failure

    def report(self, batch: Batch, trained_version: int) -> tuple[Json, list[Group]]:
        episodes, too_old, self._unreported, self._steps_too_old = self._unreported, self._steps_too_old, [], 0
        self._counts.update(episode.status for episode in episodes)
        self._env_steps += batch.env_steps
        scored = (groups := self._as_groups(episodes))[0].scored if episodes else []
        if episodes:
            self._progress.recent_groups.append((f"step {trained_version + 1}", episodes))
        return {
            "reward_mean": mean(episode.reward or 0.0 for episode in scored),
            "success_rate": mean(episode.success for episode in scored),
            "truncated_share": mean(episode.truncated for episode in scored),
            "episodes": len(episodes),
            "episodes_failed": sum(episode.status == "failed" for episode in episodes),
            "staleness_max": trained_version - batch.version,
            "queue_depth": len(self._rounds.waiting),
            "tokens_sampled": batch.agent_steps,
            "env_steps_total": self._env_steps,
            "env_steps_too_old": too_old,
            **self._sampled.step_metrics(),
            **named_means(scored),
        }, groups if episodes else []

    def counts(self) -> dict[str, int]:
        counts = self._counts + Counter(episode.status for episode in self._not_logged())
        return {"started": counts.total(), **{key: counts[key] for key in ("trained", "filtered", "failed", "pending")}}

    def state(self) -> Json:
        return {"logged": dict(self._counts), "env_steps": self._env_steps}

    async def halt(self) -> None:
        await self._rounds.halt()
        self._unreported += self._rounds.lost_episodes()

    def leftovers(self) -> list[Group]:
        episodes = [replace(each, reason=each.reason or "the run ended first") for each in self._not_logged()]
        return self._as_groups(episodes) if episodes else []

    def _not_logged(self) -> list[Episode]:
        waiting = [episode for fragment in self._rounds.waiting for episode in fragment.episodes]
        return [*self._unreported, *waiting, *(each for own in self._rounds.unfinished.values() for each in own)]

    def _as_groups(self, episodes: list[Episode]) -> list[Group]:
        for episode in episodes:
            episode.group = next(self._ids)
        return [Group(0, Task("", ""), episodes)]

    def _accept(self, fragment: Batch) -> Batch:
        self._unreported += fragment.episodes
        self._health.observe_outcomes(Group(0, Task("the environment", ""), fragment.episodes))
        for episode in fragment.episodes:
            if "worker_lost" not in episode.extra:
                self._failed_in_a_row = self._failed_in_a_row + 1 if episode.status == "failed" else 0
            if self._failed_in_a_row >= self._rollout.max_failed_groups:
                raise RunError(
                    f"{self._failed_in_a_row} episodes in a row failed (rollout.max_failed_groups). {episode.reason}"
                )
        if self._version - fragment.version <= self._rollout.max_staleness:
            return fragment
        self._steps_too_old += fragment.env_steps
        Group(0, Task("", ""), fragment.episodes).settle("filtered", "too old")
        return replace(fragment, policies={}, env_steps=0)
