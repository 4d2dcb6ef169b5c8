"""Learners that train one model together. Each is given the whole batch, and computes its share of the gradient."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch.distributed

from rlrollout.learner.packing import Sample, split_by_budget


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    def gather[Value](self, value: Value) -> list[Value]:
        """Every learner's, by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def total(self, figures: dict[str, float]) -> dict[str, float]:
        everyones = self.gather(figures)
        return {name: sum(each[name] for each in everyones) for name in figures}

    def passes(self, samples: list[Sample], budget: int) -> list[list[int]]:
        """This learner's micro-batches. All have as many, since sharded layers meet in each; a spare one is empty."""
        if self.size == 1:
            return split_by_budget(samples, budget)
        order = sorted(range(len(samples)), key=lambda index: samples[index].tokens)  # keeps shared prefixes together
        starts = list(accumulate((len(samples[index].tokens) for index in order), initial=0))
        first, last = (bisect_left(starts, starts[-1] * rank / self.size) for rank in (self.rank, self.rank + 1))
        own = order[first:last]
        parts = split_by_budget([samples[index] for index in own], budget) if own else []
        spare = max(self.gather(len(parts))) - len(parts)
        return [[own[index] for index in part] for part in parts] + [[]] * spare


ALONE = Team()
