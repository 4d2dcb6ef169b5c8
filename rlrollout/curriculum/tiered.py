"""Easy tiers first, and within a tier whatever is new, weak or due for a re-test.

Priorities are weights for rejection sampling, so a draw takes the same time for any number of tasks, and only what has
been played has a record.
"""

import heapq
from collections import Counter
from dataclasses import asdict
from random import Random

from rlrollout.config.schema import CurriculumConfig
from rlrollout.curriculum.base import Curriculum
from rlrollout.curriculum.records import NOVEL, Record, recent_rate
from rlrollout.errors import InputError, suggest
from rlrollout.types import Json, Task

_FAST_TRACK_GROUPS = 3
_TIER_WINDOW = 64  # older outcomes weigh nothing
_TRIES = 200
_LISTED = 5


class TieredCurriculum(Curriculum):
    """A skill goes by the number of its first task. A task that names no skill is its own."""

    def __init__(self, tasks: list[Task], tiers: list[str], config: CurriculumConfig, seed: int) -> None:
        super().__init__([])
        self._config, self._seed, self._given = config, seed, len(tasks)
        self._tiers: list[str | None] = [*tiers] or [None]
        self._skills: dict[str | None, list[int]] = {tier: [] for tier in self._tiers}
        self._members: dict[tuple[str | None, str], list[int]] = {}
        self._records: dict[int, Record] = {}
        self._in_flight: Counter[int] = Counter()
        self._level = self._clock = self._tier_groups = 0
        self._tier_outcomes: list[float] = []
        self._take_in(tasks)

    def add(self, tasks: list[Task]) -> None:
        for task in tasks:
            if task.tier not in self._skills:
                hint = suggest(task.tier or "", filter(None, self._tiers))
                raise InputError(f"{task.id}: its tier, {task.tier!r}, is not one of the run's. {hint}")
        super().add(tasks)

    def mark_in_flight(self, number: int) -> None:
        self._in_flight[self._skill(number)] += 1

    def record(self, number: int, successes: list[bool], taught: bool = True) -> None:
        skill, config = self._skill(number), self._config
        self._in_flight -= Counter([skill])
        if not successes:  # a broken environment says nothing about the policy
            return
        outcome = float(any(successes)) if config.group_rule == "any" else sum(successes) / len(successes)
        self._clock += 1
        self._records.setdefault(skill, Record()).update(outcome, taught, self._clock, config.mastery_rate)
        if self.tasks[number].tier != self._tiers[self._level]:  # a review, or a result from before a promotion
            return
        self._tier_groups += 1
        self._tier_outcomes = [*self._tier_outcomes[1 - _TIER_WINDOW :], outcome]
        rate = recent_rate(self._tier_outcomes)
        fast = self._tier_groups >= _FAST_TRACK_GROUPS and rate >= config.fast_track_rate
        if rate >= config.advance_rate and (fast or self._tier_groups >= config.min_groups):
            self.promote()

    def promote(self) -> bool:
        if self._level + 1 == len(self._tiers):
            return False
        self._level, self._tier_groups, self._tier_outcomes = self._level + 1, 0, []
        return True

    def stats(self) -> Json:
        records = self._records.items()
        weak = ((record.rate, skill) for skill, record in records if record.rate < self._config.mastery_rate)
        mastered = [record for _, record in records if record.mastered]
        return {
            "tier": self._tiers[self._level],
            "tier_number": self._level + 1,
            "tiers": len(self._tiers),
            "tier_groups": self._tier_groups,
            "tier_success_rate": recent_rate(self._tier_outcomes),
            "tried": len(records),
            "mastered": len(mastered),
            "due": sum(record.due_at <= self._clock for record in mastered),
            "weak_spots": {
                self.tasks[skill].skill or self.tasks[skill].id: rate for rate, skill in heapq.nsmallest(_LISTED, weak)
            },
        }

    def state(self) -> Json:
        own = {
            "tier": self._tiers[self._level],
            "clock": self._clock,
            "tier_groups": self._tier_groups,
            "tier_outcomes": self._tier_outcomes,
            "records": [[skill, asdict(record)] for skill, record in self._records.items()],
        }
        return super().state() | {"tiered": own}

    def restore(self, state: Json) -> None:
        super().restore(state)
        if own := state.get("tiered"):
            self._level, self._clock = self._tiers.index(own["tier"]), own["clock"]
            self._tier_groups, self._tier_outcomes = own["tier_groups"], own["tier_outcomes"]
            self._records = {skill: Record(**record) for skill, record in own["records"]}

    def _take_in(self, tasks: list[Task]) -> None:
        for number, task in enumerate(tasks, len(self.tasks)):
            members = self._members.setdefault((task.tier, task.skill), []) if task.skill else []
            if not members:
                self._skills[task.tier].append(number)
            members.append(number)
        super()._take_in(tasks)

    def _skill(self, number: int) -> int:
        return self._siblings(number)[0]

    def _siblings(self, number: int) -> list[int]:
        task = self.tasks[number]
        return self._members[task.tier, task.skill] if task.skill else [number]

    def _draw(self) -> int:
        random = Random(f"{self._seed}/{self._drawn}")
        current, skill = self._skills[self._tiers[self._level]], None
        if self._level and random.random() < self._config.review_share:
            skill = self._by_priority([self._skills[tier] for tier in self._tiers[: self._level]], random)
        if skill is None:
            skill = self._by_priority([current], random)
        if skill is None:  # all are resting or in flight
            skill = min(random.sample(current, min(len(current), _TRIES)), key=self._rest)
        return random.choice(self._siblings(skill))

    def _by_priority(self, tiers: list[list[int]], random: Random) -> int | None:
        for _ in range(_TRIES):
            skill = random.choice(random.choice(tiers) if len(tiers) > 1 else tiers[0])
            record = self._records.get(skill)
            # A skill with many tasks can have several in flight.
            free = 1 - self._in_flight[skill] / len(self._siblings(skill))
            if random.random() * NOVEL < free * (record.priority(self._clock) if record else NOVEL):
                return skill
        return None

    def _rest(self, skill: int) -> tuple[int, int]:
        return self._in_flight[skill], self._records[skill].due_at if skill in self._records else 0
