"""The keys for sampling in rounds, and for Ray."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from rlrollout.config.section import Name, NonNegative, Positive, PositiveCount, Section

_WORKERS_BY_DEFAULT = 2


class Budget(Section):
    env_steps: PositiveCount | None = None
    agent_steps: PositiveCount | None = None
    round_timeout: Positive | None = None
    deadline: Positive = 3600.0
    random_actions: bool = False

    @property
    def steps(self) -> int | None:
        return self.env_steps or self.agent_steps

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.env_steps and self.agent_steps:
            raise ValueError("give the budget in env_steps or in agent_steps, and set the other to null")
        return self


class RayConfig(Section):
    address: Annotated[str, Field(pattern=r"^(local|auto|[^/\s]+:\d{1,5})$")] | None = None
    workers: Annotated[int, Field(ge=0, le=4096)] | None = None
    worker_cpus: NonNegative = 1.0
    worker_gpus: NonNegative | None = None
    worker_resources: dict[Name, Positive] = {}
    learners: Annotated[int, Field(ge=0, le=1024)] = 0
    learner_cpus: NonNegative = 1.0
    learner_resources: dict[Name, Positive] = {}
    shard: bool = False
    files: list[Name] = []
    timeout: Positive = 60.0

    @property
    def worker_count(self) -> int:
        """0 leaves sampling to the run's own process."""
        return (_WORKERS_BY_DEFAULT if self.address else 0) if self.workers is None else self.workers

    @property
    def enabled(self) -> bool:
        return bool(self.worker_count or self.learners)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.shard and self.learners < 2:
            raise ValueError("ray.shard splits the model between learners, so it needs ray.learners of 2 or more")
        for key in ("worker_cpus", "worker_gpus", "learner_cpus"):
            if (amount := getattr(self, key) or 0) > 1 and amount % 1:
                raise ValueError(f"Ray takes only whole numbers above 1, and ray.{key} is {amount}")
        return self
