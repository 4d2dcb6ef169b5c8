"""The keys under `env`, for each kind of environment."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from rlrollout.config.control import UNTRAINED
from rlrollout.config.section import Count, Name, NonNegative, Positive, PositiveCount, Section


class RewardConfig(Section):
    name: Name
    weight: float = 1.0
    args: dict[str, Any] = {}

    @property
    def label(self) -> str:
        return self.name.rpartition(":")[2]


def reward_entries(value: Any) -> list[Any]:
    """One reward or several, each a name or a mapping, as a list of mappings."""
    entries = value if isinstance(value, list) else [value]
    return [{"name": entry} if isinstance(entry, str) else entry for entry in entries]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Names = Annotated[list[Name], Field(min_length=1), BeforeValidator(_listed)]
PoolSize = Annotated[int, Field(ge=1, le=4096)]


class EnvConfig(Section):
    paths: ClassVar[tuple[str, ...]] = ("path", "eval_path")
    targets: ClassVar[tuple[str, ...]] = ()  # keys that may hold file.py:name
    other_defaults: ClassVar[dict[str, dict[str, Any]]] = {}  # of other sections, under this kind

    kind: str
    path: Name | None = None
    eval_path: Name | None = None
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2
    system: str | None = None
    reward: list[RewardConfig] = []
    success_reward: Name | None = None
    success_threshold: float = 0.99
    failure_reward: float | None = None
    reward_timeout: Positive = 60.0
    reward_workers: PositiveCount = 4
    pool_size: PoolSize | None = None

    _list_rewards = field_validator("reward", mode="before")(reward_entries)

    @property
    def tasks_are_seeds(self) -> bool:
        return isinstance(self, SeededConfig) and not self.path


class DatasetConfig(EnvConfig):
    kind: Literal["dataset"] = "dataset"
    path: Name
    reward: list[RewardConfig] = [RewardConfig(name="exact_match")]


class InteractiveConfig(EnvConfig):
    step_timeout: Positive = 60.0


class SeededConfig(InteractiveConfig):
    """An environment that can make up its own tasks, from a seed and a tier."""

    seeds: Annotated[int, Field(ge=1, le=10_000_000)] = 10_000
    tiers: Annotated[list[int | Name], Field(min_length=1)] | None = None
    step_rewards: Literal["sum", "last"] = "sum"
    args: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.tiers and self.path:
            raise ValueError("env.tiers is for tasks that are seeds. With env.path, give the file a 'tier' column")
        if self.tiers and len(set(map(str, self.tiers))) < len(self.tiers):
            raise ValueError("env.tiers names a tier twice")
        return self


class PythonConfig(SeededConfig):
    targets = ("target",)

    kind: Literal["python"] = "python"
    target: Name


class OpenEnvConfig(SeededConfig):
    kind: Literal["openenv"] = "openenv"
    url: Names
    action_field: Name | None = None
    observation_field: Names | None = None
    success_field: Name | None = None
    tier_field: Name = "tier"
    token_variable: Name | None = None
    reconnect_timeout: Positive = 60.0


class ReasoningGymConfig(EnvConfig):
    kind: Literal["reasoning_gym"] = "reasoning_gym"
    name: Name
    levels: Annotated[list[Count], Field(min_length=1)] | None = None
    tasks_per_level: Annotated[int, Field(ge=2, le=1_000_000)] = 500
    args: dict[str, Any] = {}
    path: None = None
    eval_path: None = None


class AwsConfig(InteractiveConfig):
    paths = ("files",)

    kind: Literal["aws"] = "aws"
    files: Names = ["experiments://aws-tasks"]
    tiers: list[Literal["warmup", "beginner", "intermediate", "advanced", "expert", "drift"]] | None = None
    templates: Names | None = None
    tasks_per_template: Annotated[int, Field(ge=1, le=100_000)] = 100
    chaos: Annotated[float, Field(ge=0, le=10)] = 1.0
    patience: PositiveCount | None = None
    max_output: PositiveCount = 2000
    system: str | None = "You operate an AWS account. Reply with one aws command, and then you will see its output."
    path: None = None
    eval_path: None = None


class ProxyConfig(EnvConfig):
    targets = ("judge", "client")
    other_defaults = {
        "run": {"steps": 10_000},
        "rollout": {"max_new_tokens": 4096, "max_staleness": 16},
        "checkpoint": {"keep": 5},
    }

    kind: Literal["proxy"] = "proxy"
    host: Name = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 30000
    method: Literal["rl", "opd", "combine"] = "rl"
    judge: Name | None = "local"
    judge_model: Name | None = None
    judge_key_variable: Name | None = None
    judge_votes: Annotated[int, Field(ge=1, le=64)] = 3
    judge_temperature: NonNegative = 0.6
    judge_max_tokens: PositiveCount = 1024
    judge_timeout: Positive = 120.0
    judge_workers: PositiveCount = 8
    client: Name | None = None
    record: bool = True
    max_requests: PositiveCount = 256
    max_queued_turns: PositiveCount = 1024
    max_open_turns: PositiveCount = 4096
    feedback_timeout: Positive = 3600.0
    path: None = None

    @property
    def judge_url(self) -> str | None:
        return self.judge if self.judge and is_url(self.judge) else None

    @property
    def judge_function(self) -> str | None:
        return None if self.judge_url or self.judge == "local" else self.judge

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.judge_function and ":" not in self.judge_function:
            raise ValueError("env.judge must be file.py:function, local, an http(s) URL or null")
        if self.judge_url and ("@" in self.judge_url or "?" in self.judge_url):
            raise ValueError(
                "env.judge is written to the run folder, so it may hold no login or query. "
                "Name the key's environment variable in env.judge_key_variable"
            )
        if self.judge_url and not self.judge_model:
            raise ValueError("a judge at a URL needs env.judge_model")
        if bool(self.eval_path) != bool(self.reward):
            raise ValueError("env.eval_path and env.reward go together here, for evals. env.judge scores training")
        return self


class GymnasiumConfig(EnvConfig):
    targets = ("target",)
    other_defaults = {
        "model": {"name": UNTRAINED},
        "learner": {"loss": "ppo", "epochs": 10, "max_grad_norm": 0.5},
        "checkpoint": {"every": 50},
        "eval": {"every": 50, "tasks": 20},
    }

    kind: Literal["gymnasium"] = "gymnasium"
    name: Name | None = None
    target: Name | None = None
    args: dict[str, Any] = {}
    max_steps: PositiveCount | None = None
    pool_size: PoolSize = 8
    success_threshold: float | None = None  # type: ignore[assignment]

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if bool(self.name) == bool(self.target):
            raise ValueError("give either env.name, such as CartPole-v1, or env.target as file.py:function")
        return self


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


ENV_KINDS: dict[str, type[EnvConfig]] = {
    "dataset": DatasetConfig,
    "python": PythonConfig,
    "openenv": OpenEnvConfig,
    "reasoning_gym": ReasoningGymConfig,
    "aws": AwsConfig,
    "proxy": ProxyConfig,
    "gymnasium": GymnasiumConfig,
}


def kind_of(value: Any) -> str:
    """Without `kind`, a key that only one kind needs tells which is meant."""
    values = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return str(values.get("kind") or ("python" if "target" in values else "openenv" if "url" in values else "dataset"))


AnyEnvConfig = Annotated[
    Annotated[DatasetConfig, Tag("dataset")]
    | Annotated[PythonConfig, Tag("python")]
    | Annotated[OpenEnvConfig, Tag("openenv")]
    | Annotated[ReasoningGymConfig, Tag("reasoning_gym")]
    | Annotated[AwsConfig, Tag("aws")]
    | Annotated[ProxyConfig, Tag("proxy")]
    | Annotated[GymnasiumConfig, Tag("gymnasium")],
    Discriminator(kind_of),
]
