"""The keys under `env`, for each kind of environment."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from rlrollout.config.control import UNTRAINED
from rlrollout.config.section import Count, Name, NonNegative, Positive, PositiveCount, Section


class RewardConfig(Section):
    name: Name
    """A built-in, or `file.py:function`."""
    weight: float = 1.0
    """In the sum."""
    args: dict[str, Any] = {}
    """Further keywords."""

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
    """[`dataset`, `reasoning_gym`](tasks-and-rewards.md), [`python`](environments.md), [`openenv`](openenv.md),
    [`aws`](aws.md), [`proxy`](proxy.md#keys) or [`gymnasium`](gymnasium.md). Left out, it is `python` with a `target`,
    `openenv` with a `url`, and otherwise `dataset`."""
    path: Name | None = None
    """The task file. `dataset` needs one; `python` and `openenv` may have one."""
    eval_path: Name | None = None
    """Held-out tasks. Without it, part of `path` is held out."""
    columns: dict[Name, Name] = {}
    """What the files call our columns, as in `{prompt: question, answer: solution}`."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of `path` that is held out."""
    system: str | None = None
    """The system message for tasks that have none."""
    reward: list[RewardConfig] = []
    """A built-in, `file.py:function`, or a weighted list. For `dataset`, the default is `exact_match`."""
    success_reward: Name | None = None
    """The function on which success is judged. By default the environment's verdict, or else the first."""
    success_threshold: float = 0.99
    """Its least successful value, before weighting."""
    failure_reward: float | None = None
    """In training, the reward for an episode that could not be scored. Null leaves it out."""
    reward_timeout: Positive = 60.0
    """Seconds for one call of a reward function."""
    reward_workers: PositiveCount = 4
    """The most processes that run reward functions."""
    pool_size: PoolSize | None = None
    """Episodes that one worker plays at once. By default all that may run, up to 256, or 64 for `aws`."""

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
    """Seconds for one reset or step."""


class SeededConfig(InteractiveConfig):
    """An environment that can make up its own tasks, from a seed and a tier."""

    seeds: Annotated[int, Field(ge=1, le=10_000_000)] = 10_000
    """Without `path`, how many training seeds there are."""
    tiers: Annotated[list[int | Name], Field(min_length=1)] | None = None
    """Without `path`, the tiers that `reset` is asked for, easiest first."""
    step_rewards: Literal["sum", "last"] = "sum"
    """`last` if each reward is the score so far."""
    args: dict[str, Any] = {}
    """Keywords for the class, or for each of a server's resets."""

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
    """`file.py:Class`."""


class OpenEnvConfig(SeededConfig):
    kind: Literal["openenv"] = "openenv"
    url: Names
    """One or several."""
    action_field: Name | None = None
    """By default from the server's schema."""
    observation_field: Names | None = None
    """One or several. By default from the server's schema."""
    success_field: Name | None = None
    """The server's name for its success flag, by default `task_achieved`."""
    tier_field: Name = "tier"
    """The server's name for the tier."""
    token_variable: Name | None = None
    """The environment variable that holds a bearer token."""
    reconnect_timeout: Positive = 60.0
    """Seconds without any server before the run fails."""


class ReasoningGymConfig(EnvConfig):
    kind: Literal["reasoning_gym"] = "reasoning_gym"
    name: Name
    """One of the library's datasets."""
    levels: Annotated[list[Count], Field(min_length=1)] | None = None
    """Its difficulty levels, by default all."""
    tasks_per_level: Annotated[int, Field(ge=2, le=1_000_000)] = 500
    """How many are generated."""
    args: dict[str, Any] = {}
    """Keywords for the generator."""
    path: None = None
    eval_path: None = None


class AwsConfig(InteractiveConfig):
    paths = ("files",)

    kind: Literal["aws"] = "aws"
    files: Names = ["experiments://aws-tasks"]
    """Task templates."""
    tiers: list[Literal["warmup", "beginner", "intermediate", "advanced", "expert", "drift"]] | None = None
    """Which to use, by default all."""
    templates: Names | None = None
    """Which to use, by default all. It takes patterns such as `create-*`."""
    tasks_per_template: Annotated[int, Field(ge=1, le=100_000)] = 100
    """How many are generated."""
    chaos: Annotated[float, Field(ge=0, le=10)] = 1.0
    """Scales the chance of a silent change. See [a turn](aws.md#a-turn)."""
    patience: PositiveCount | None = None
    """In training, an episode ends after this many commands in a row that gain nothing."""
    max_output: PositiveCount = 2000
    """Characters of a command's output that the model sees."""
    system: str | None = "You operate an AWS account. Reply with one aws command, and then you will see its output."
    """The system message."""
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
    """Beyond loopback, it needs a key."""
    port: Annotated[int, Field(ge=0, le=65535)] = 30000
    """0 takes a free one."""
    method: Literal["rl", "opd", "combine"] = "rl"
    """How feedback becomes a gradient."""
    judge: Name | None = "local"
    """`local`, `file.py:function`, a URL, or null for explicit feedback only."""
    judge_model: Name | None = None
    """For a URL: the model."""
    judge_key_variable: Name | None = None
    """For a URL: the environment variable that holds its key."""
    judge_votes: Annotated[int, Field(ge=1, le=64)] = 3
    """For a model: samples that vote."""
    judge_temperature: NonNegative = 0.6
    """For a model."""
    judge_max_tokens: PositiveCount = 1024
    """For a model."""
    judge_timeout: Positive = 120.0
    """Seconds for a function or a URL."""
    judge_workers: PositiveCount = 8
    """Judgements at once."""
    client: Name | None = None
    """`file.py:function`, called with the base URL to play the users."""
    record: bool = True
    """False keeps neither text nor token ids."""
    max_requests: PositiveCount = 256
    """Replies in progress or waiting."""
    max_queued_turns: PositiveCount = 1024
    """Waiting for the judge, and again for the learner."""
    max_open_turns: PositiveCount = 4096
    """How many turns await feedback, up to 8 million tokens."""
    feedback_timeout: Positive = 3600.0
    """Seconds for which they wait."""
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
    """A Gymnasium id, `module:Id`, or a PettingZoo parallel id such as `classic/rps-v2`."""
    target: Name | None = None
    """In place of `name`: `file.py:Name`, which makes a `gymnasium.Env` or a `pettingzoo.ParallelEnv`."""
    args: dict[str, Any] = {}
    """Keywords for either."""
    max_steps: PositiveCount | None = None
    """Truncates an episode. By default the environment's limit, or 10,000."""
    pool_size: PoolSize = 8
    """Copies on each worker. They step together, with one forward pass for each policy."""
    success_threshold: float | None = None  # type: ignore[assignment]
    """The least successful return, by default the environment's `reward_threshold`. `is_success` in the last step's
    info outranks it."""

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
