"""Experience as columns, for sampling in rounds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rlrollout.types import SHARED_POLICY, Episode, Group, Json

Columns = dict[str, NDArray[Any]]  # with a row for each agent step

_LEAST_SPREAD = 1e-4


@dataclass
class Batch:
    policies: dict[str, Columns] = field(default_factory=dict)
    env_steps: int = 0
    episodes: list[Episode] = field(default_factory=list)  # those that ended in it
    groups: list[Group] = field(default_factory=list)  # a language model's
    version: int = 0  # the oldest that acted
    worker: int | None = None  # None once merged
    seconds: float = 0.0

    @property
    def agent_steps(self) -> int:
        return sum(len(columns["rewards"]) for columns in self.policies.values())

    @classmethod
    def merge(cls, batches: Sequence[Self]) -> Self:
        by_policy: dict[str, list[Columns]] = {}
        for batch in batches:
            for policy, columns in batch.policies.items():
                by_policy.setdefault(policy, []).append(columns)
        return cls(
            {
                policy: {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
                for policy, parts in by_policy.items()
            },
            sum(batch.env_steps for batch in batches),
            [episode for batch in batches for episode in batch.episodes],
            [group for batch in batches for group in batch.groups],
            min((batch.version for batch in batches if batch.env_steps), default=0),
            seconds=sum(batch.seconds for batch in batches),
        )

    @classmethod
    def of_groups(cls, groups: list[Group]) -> Self:
        """A language model's turn is a step. What no turn earned, such as a reward function's score, is the last's."""
        rows: list[tuple[float, float, float, bool]] = []
        for group in groups:
            for episode in group.scored:
                total, earned = episode.reward or 0.0, [turn.reward or 0.0 for turn in episode.turns[:-1]]
                advantage = total - fmean(group.rewards)
                rows += [(reward, total, advantage, False) for reward in earned]
                rows.append((total - sum(earned), total, advantage, True))
        names = ("rewards", "episode_rewards", "advantages", "ended")
        policies = (
            {SHARED_POLICY: dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))} if rows else {}
        )
        version = min((episode.policy_version or 0 for group in groups for episode in group.scored), default=0)
        return cls(policies, len(rows), [episode for group in groups for episode in group.episodes], groups, version)


def standardize(batch: Batch, fields: Iterable[str]) -> Batch:
    """A copy in which each field has mean 0 and deviation 1 within each policy. A missing field is skipped."""
    wanted = {fields} if isinstance(fields, str) else set(fields)

    def whitened(values: NDArray[Any]) -> NDArray[Any]:
        wide = values.astype(np.float64)
        result: NDArray[Any] = (wide - wide.mean()) / max(_LEAST_SPREAD, wide.std())
        return result.astype(np.result_type(values, np.float32))

    policies = {
        policy: {name: whitened(values) if name in wanted else values for name, values in columns.items()}
        for policy, columns in batch.policies.items()
    }
    return replace(batch, policies=policies)


@dataclass
class Sampled:
    """What sampling to a budget returns."""

    fragments: list[Batch]  # one for each worker and round
    rounds: int
    carried_over: int  # environment steps that wait for the next call
    shortfall: str | None = None  # why the budget was not met

    @property
    def short(self) -> bool:
        return self.shortfall is not None

    @cached_property
    def batch(self) -> Batch:
        return Batch.merge(self.fragments)

    @cached_property
    def by_worker(self) -> dict[int, Batch]:
        numbers = sorted({each.worker for each in self.fragments if each.worker is not None})
        merged = {number: Batch.merge([each for each in self.fragments if each.worker == number]) for number in numbers}
        return {number: replace(batch, worker=number) for number, batch in merged.items()}

    @property
    def metrics(self) -> list[Json]:
        """One entry for each worker."""
        return [_figures(batch) for batch in self.by_worker.values()]

    def step_metrics(self) -> Json:
        return {
            "env_steps": self.batch.env_steps,
            "agent_steps": self.batch.agent_steps,
            "rounds": self.rounds,
            "carried_over": self.carried_over,
            "shortfall": self.shortfall,
            "by_worker": self.metrics,
        }


def _figures(batch: Batch) -> Json:
    rewards = [episode.reward for episode in batch.episodes if episode.reward is not None]
    return {
        "worker": batch.worker,
        "env_steps": batch.env_steps,
        "agent_steps": batch.agent_steps,
        "episodes": len(batch.episodes),
        "episodes_failed": len(batch.episodes) - len(rewards),
        "reward_mean": fmean(rewards) if rewards else None,
        "seconds": batch.seconds,
    }
