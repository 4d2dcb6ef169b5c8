"""The keys for sampling in rounds, and for Ray."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from rlrollout.config.section import Name, NonNegative, Positive, PositiveCount, Section

_WORKERS_BY_DEFAULT = 2


class Budget(Section):
    env_steps: PositiveCount | None = None
    """The budget. It is a floor: no fragment is cut. Without one, there is one round."""
    agent_steps: PositiveCount | None = None
    """The budget, in place of `env_steps`."""
    round_timeout: Positive | None = None
    """Seconds that a round waits. A late worker holds up no further round, and its fragment joins when it comes."""
    deadline: Positive = 3600.0
    """Seconds for the whole batch, after which it is returned short."""
    random_actions: bool = False
    """Act uniformly at random, or reply with evenly drawn tokens. Evals still use the policy."""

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
    """`local`, `auto` or `HOST:PORT`. With only `workers` or `learners` set, it is `local`."""
    workers: Annotated[int, Field(ge=0, le=4096)] | None = None
    """Rollout workers, each with its sampler and `env.pool_size` environments: by default 2 with an `address`. 0
    samples in the run's own process."""
    worker_cpus: NonNegative = 1.0
    """For each. It is also PyTorch's number of threads."""
    worker_gpus: NonNegative | None = None
    """For each: by default an even share of those that the learners leave. With 0 it samples on the CPU."""
    worker_resources: dict[Name, Positive] = {}
    """Ray's custom resources, such as `{simulator: 1}`."""
    learners: Annotated[int, Field(ge=0, le=1024)] = 0
    """Learners that Ray places, each on a GPU if there are any. 0 learns in the run's own process."""
    learner_cpus: NonNegative = 1.0
    """For each."""
    learner_resources: dict[Name, Positive] = {}
    """Ray's custom resources."""
    shard: bool = False
    """Splits the model's layers between the learners, with FSDP."""
    files: list[Name] = []
    """Further files or folders for the workers."""
    timeout: Positive = 60.0
    """Seconds to reach the cluster, to place an actor, and for an actor to answer. Loading, and learners' waits for
    each other, may take ten times as long."""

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
