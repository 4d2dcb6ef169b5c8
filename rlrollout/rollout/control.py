"""Plays many copies of a Gymnasium or PettingZoo environment in step, with one forward pass for each policy."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlrollout.batches import Batch
from rlrollout.config.control import ControlConfig
from rlrollout.envs.control.games import Games
from rlrollout.envs.control.table import Table
from rlrollout.rollout.trajectories import Trajectory, to_columns
from rlrollout.sampler.small_policy import SmallPolicy
from rlrollout.types import HELD_OUT_SEEDS, ControlEpisode, Episode

Policies = Mapping[str, SmallPolicy]


class VectorPlayer:
    def __init__(self, games: Games, size: int, seed: tuple[int, ...], on_step: Callable[[], None]) -> None:
        self._games, self._tables, self._on_step = games, [Table(games) for _ in range(size)], on_step
        self._chance = np.random.default_rng(seed)

    @property
    def unfinished(self) -> list[Episode]:
        return [table.episode for table in self._tables if table.episode]

    def sample(self, policies: Policies, version: int, length: int, config: ControlConfig) -> Batch:
        """`length` steps of every copy. Episodes go on in the next call."""
        batch, kept = Batch(version=version), defaultdict[str, list[Trajectory]](list)
        paths = {table: defaultdict[Any, Trajectory](list) for table in self._tables}
        steps = dict.fromkeys(self._tables, 0)

        def keep(table: Table) -> None:
            """The steps of a failed episode are not kept."""
            if table.episode and table.episode.status != "failed":
                batch.env_steps += steps[table]
                for agent, trajectory in paths[table].items():
                    kept[self._games.policy_of[agent]].append(trajectory)
            paths[table].clear()
            steps[table] = 0

        for _ in range(length):
            for table in self._tables:
                if not table.episode:
                    self._begin(table, int(self._chance.integers(HELD_OUT_SEEDS)), version)
            for table, actions in self._choose(policies, 1.0).items():
                if actions:
                    seen, path = table.observations, paths[table]
                    for agent, outcome in table.step(actions).items():
                        path[agent].append((seen[agent], actions[agent], *outcome))
                    steps[table] += 1
                if table.episode and not table.observations:
                    keep(table)
                    batch.episodes.append(table.episode)
                    table.episode = None
        for table in self._tables:
            keep(table)
        batch.policies = {name: to_columns(own, policies[name], version, config) for name, own in kept.items()}
        return batch

    def play(self, policies: Policies, version: int, seeds: list[int], temperature: float) -> list[Episode]:
        """One whole episode for each seed."""
        waiting, episodes = seeds[::-1], list[Episode]()
        while waiting or any(table.observations for table in self._tables):
            for table in self._tables:
                if waiting and not table.observations:
                    episodes.append(self._begin(table, waiting.pop(), version))
            for table, actions in self._choose(policies, temperature).items():
                if actions:
                    table.step(actions)
        return episodes

    def close(self) -> None:
        for table in self._tables:
            table.close()

    def _begin(self, table: Table, seed: int, version: int) -> Episode:
        self._on_step()
        table.begin(episode := ControlEpisode(f"seed {seed}", 0, 0, first_version=version), seed)
        return episode

    def _choose(self, policies: Policies, temperature: float) -> dict[Table, dict[Any, Any]]:
        self._on_step()
        seats, policy_of = defaultdict[str, list[tuple[Table, Any]]](list), self._games.policy_of
        for table in self._tables:
            for agent in table.observations:
                seats[policy_of[agent]].append((table, agent))
        actions: dict[Table, dict[Any, Any]] = {table: {} for table in self._tables}
        for name, own in seats.items():
            seen = np.array([table.observations[agent] for table, agent in own])
            chosen = policies[name].choose(seen, temperature, self._chance)
            for (table, agent), action in zip(own, chosen if chosen.ndim > 1 else chosen.tolist(), strict=True):
                actions[table][agent] = action
        return actions
