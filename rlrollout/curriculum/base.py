"""What every curriculum does. Tasks go by their place in `tasks`."""

from abc import ABC, abstractmethod
from collections import deque

from rlrollout.types import Json, Task


class Curriculum(ABC):
    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = list(tasks)
        self._given = len(tasks)
        self._urgent: deque[int] = deque()
        self._drawn = 0

    @property
    def added(self) -> list[Task]:
        return self.tasks[self._given :]

    @property
    def epochs(self) -> float:
        return self._drawn / max(1, len(self.tasks))

    def next_task(self) -> int:
        """It is in flight until its result is recorded."""
        number = self._urgent.popleft() if self._urgent else self._draw()
        self._drawn += 1
        self.mark_in_flight(number)
        return number

    def add(self, tasks: list[Task]) -> None:
        """They are played next, and then like any other."""
        self._urgent.extend(range(len(self.tasks), len(self.tasks) + len(tasks)))
        self._take_in(tasks)

    def mark_in_flight(self, number: int) -> None:
        return None

    def record(self, number: int, successes: list[bool], taught: bool = True) -> None:
        """One group's result: a flag for each member that was scored, and whether their rewards differed."""
        return

    def promote(self) -> bool:
        """Moves to the next tier, if there is one."""
        return False

    def stats(self) -> Json | None:
        return None

    def state(self) -> Json:
        return {"drawn": self._drawn, "urgent": list(self._urgent), "added": [task.to_json() for task in self.added]}

    def restore(self, state: Json) -> None:
        """On a new curriculum. The state may come from another strategy."""
        self._take_in([Task(**task) for task in state["added"]])
        self._drawn, self._urgent = state["drawn"], deque(state["urgent"])

    def _take_in(self, tasks: list[Task]) -> None:
        self.tasks += tasks

    @abstractmethod
    def _draw(self) -> int: ...
