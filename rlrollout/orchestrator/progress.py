"""What a run or an evaluation is doing now. Other threads may read it at any time."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rlrollout.types import Episode, Json


@dataclass
class Progress:
    activity: str = "checking the tasks"
    done: int = 0  # of the activity's parts, if it has any
    total: int = 0
    unit: str = "episodes"
    model_ready: bool = False
    folder: Path | None = None
    url: str | None = None  # a proxy's base URL, once it is listening
    serving: Callable[[], Json] | None = None  # and its status
    workers: Callable[[], list[Json]] = list  # the status of those that Ray has placed
    waiting_for: str = "rollouts"  # between steps
    sampled_unit: str = "tok"
    step: int = 0
    steps: int = 0
    policy_version: int = 0
    groups_ready: int = 0
    groups_running: int = 0
    metrics: list[Json] = field(default_factory=list)  # of the steps that this process took
    evals: list[Json] = field(default_factory=list)
    recent_groups: deque[tuple[str, list[Episode]]] = field(default_factory=lambda: deque(maxlen=8))

    def begin(self, activity: str, total: int = 0, unit: str = "episodes") -> None:
        self.activity, self.done, self.total, self.unit = activity, 0, total, unit

    @property
    def seconds_left(self) -> float | None:
        recent = [metrics["step_seconds"] for metrics in self.metrics[-20:]]
        return (self.steps - self.step) * sum(recent) / len(recent) if recent else None
