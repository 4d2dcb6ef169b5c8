"""What the loop trains: a language model, or small networks. Each brings its learner, workers and source."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rlrollout.config.scaling import Budget
from rlrollout.orchestrator.crew import Crew
from rlrollout.orchestrator.health import Health
from rlrollout.orchestrator.plan import ResumePoint
from rlrollout.orchestrator.source import Source
from rlrollout.types import Group, Json

if TYPE_CHECKING:
    from rlrollout.batches import Sampled


class Trial[Batch](NamedTuple):
    """A few groups, played as training would play them."""

    groups: list[Group]
    useful: int
    batch: Batch | None  # of those that could be trained on
    batches_in_a_step: float
    sampling_seconds: float  # of a step


class Trainee[Batch](ABC):
    crew: Crew[Any]
    source: Source[Batch]
    health: Health
    fingerprint: str  # of what a resumed run must not change
    model_fingerprint: str | None = None
    rate: float
    holds_out: bool  # tasks for evals
    single_turn = False
    serves_clients = False
    needs_warm_start = False

    @property
    @abstractmethod
    def version(self) -> int:
        """The learner's."""

    @abstractmethod
    async def prepare(self, resumed: ResumePoint | None) -> Iterable[str]:
        """Before the run folder is written. Returns the keys of the prompts that may be trained on."""

    async def warm_start(self) -> Json | None:
        return None

    @abstractmethod
    async def train(self, batch: Batch, will_publish: bool) -> Json | None:
        """None means that the gradient was not finite, and nothing changed."""

    @abstractmethod
    async def publish(self) -> None: ...

    async def probe_gap(self, batch: Batch) -> float | None:
        return None

    @abstractmethod
    async def play_held_out(self) -> list[Group]: ...

    @abstractmethod
    async def sample(self, budget: Budget) -> "Sampled":
        """For a caller, not for training."""

    @abstractmethod
    async def try_out(self, count: int) -> Trial[Batch]: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Is called off the event loop."""
