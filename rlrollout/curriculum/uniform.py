"""Every task once in a shuffled order, then again in another."""

from collections import deque

import numpy as np

from rlrollout.types import Json, Task


class UniformCurriculum:
    def __init__(self, tasks: list[Task], seed: int) -> None:
        self.tasks, self._seed = list(tasks), seed
        self._given = len(tasks)
        self._urgent: deque[int] = deque()
        self._epoch = self._cursor = 0
        self._begin_epoch(0, len(tasks))

    @property
    def added(self) -> list[Task]:
        return self.tasks[self._given :]

    @property
    def epochs(self) -> float:
        return self._epoch + self._cursor / len(self._order)

    def next_task(self) -> int:
        """Its place in `tasks`."""
        if self._urgent:
            return self._urgent.popleft()
        if self._cursor == len(self._order):
            self._begin_epoch(self._epoch + 1, len(self.tasks))
        self._cursor += 1
        return int(self._order[self._cursor - 1])

    def add(self, tasks: list[Task]) -> None:
        """They are played next, and then in every later epoch."""
        self._urgent.extend(range(len(self.tasks), len(self.tasks) + len(tasks)))
        self.tasks += tasks

    def state(self) -> Json:
        return {
            "epoch": self._epoch,
            "size": len(self._order),
            "cursor": self._cursor,
            "urgent": list(self._urgent),
            "added": [task.to_json() for task in self.added],
        }

    def restore(self, state: Json) -> None:
        self.tasks[self._given :] = [Task(**task) for task in state["added"]]
        self._begin_epoch(state["epoch"], state["size"])
        self._cursor, self._urgent = state["cursor"], deque(state["urgent"])

    def _begin_epoch(self, epoch: int, size: int) -> None:
        self._epoch, self._cursor = epoch, 0
        self._order = np.random.default_rng((self._seed, epoch)).permutation(size)
