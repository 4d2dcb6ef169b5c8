"""Every task once in a shuffled order, then again in another."""

import numpy as np

from rlrollout.curriculum.base import Curriculum
from rlrollout.types import Json, Task


class UniformCurriculum(Curriculum):
    def __init__(self, tasks: list[Task], seed: int) -> None:
        super().__init__(tasks)
        self._seed = seed
        self._epoch = self._cursor = 0
        self._begin_epoch(0, len(tasks))

    def state(self) -> Json:
        return super().state() | {"uniform": {"epoch": self._epoch, "size": len(self._order), "cursor": self._cursor}}

    def restore(self, state: Json) -> None:
        super().restore(state)
        if own := state.get("uniform"):
            self._begin_epoch(own["epoch"], own["size"])
            self._cursor = own["cursor"]

    def _draw(self) -> int:
        if self._cursor == len(self._order):
            self._begin_epoch(self._epoch + 1, len(self.tasks))
        self._cursor += 1
        return int(self._order[self._cursor - 1])

    def _begin_epoch(self, epoch: int, size: int) -> None:
        self._epoch, self._cursor = epoch, 0
        self._order = np.random.default_rng((self._seed, epoch)).permutation(size)
