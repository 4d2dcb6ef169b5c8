"""The records that pass between the parts of a run."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Protocol, Self

Json = dict[str, Any]
Message = dict[str, Any]
Status = Literal["pending", "trained", "filtered", "failed"]


HELD_OUT_SEEDS = 1_000_000_000  # seeds from here up are never trained on
LOGGED_CHARACTERS = 10_000  # of an observation
SHARED_POLICY = "shared"
ENV_VERDICT = "env_success"  # a key of `Episode.extra`


def as_messages(content: str | list[Message]) -> list[Message]:
    if isinstance(content, str):
        return [{"role": "user", "content": content}] if content else []
    return content


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    if system and not (messages and messages[0]["role"] == "system"):
        return [{"role": "system", "content": system}, *messages]
    return messages


def _label(value: Any) -> str | None:
    return None if value is None else str(value).strip() or None


@dataclass(frozen=True, slots=True)
class Task:
    id: str
    prompt: str | list[Message]  # empty where the environment supplies it
    system: str | None = None
    columns: Json = field(default_factory=dict)
    interactive: bool = False  # then it has a `seed` among its columns
    apart: bool = False  # held out, of a kind that training never shows, and reported on its own

    @property
    def messages(self) -> list[Message]:
        return with_system(as_messages(self.prompt), self.system)

    @property
    def tier(self) -> str | None:
        return _label(self.columns.get("tier"))

    @property
    def skill(self) -> str | None:
        """Tasks of one skill share a record in the curriculum."""
        return _label(self.columns.get("skill"))

    def to_json(self) -> Json:
        return asdict(self)


class ToolCall(NamedTuple):
    name: str
    arguments: Json


class Action(NamedTuple):
    text: str
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(slots=True)
class Observation:
    """What an environment answers to a reset or a step."""

    content: str | list[Message] = ""
    reward: float | None = None  # what this step adds
    done: bool = False
    success: bool | None = None  # None leaves it to the success threshold
    truncated: bool = False
    stopped: bool = False  # the policy or a limit ended it, so the environment owes no reward
    tools: list[Json] | None = None  # after a reset: the functions that the policy may call
    info: Json = field(default_factory=dict)
    bonus: float | None = None  # at the end: a reward that is added, even where the others are levels
    attributes: Json | None = None  # at the end: the environment's own, for reward functions

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(str(message.get("content") or "") for message in self.content)


class Stream(IntEnum):
    """Keeps the random numbers of one purpose apart from another's."""

    TRAINING = 0
    EVALUATION = 1
    REQUESTED = 2
    PROBE = 3
    DEMONSTRATION = 4
    SERVING = 5
    JUDGING = 6


@dataclass(frozen=True)
class Sampling:
    stream: Stream
    temperature: float
    max_new_tokens: int
    at_random: bool = False


MOST_ALTERNATIVES = 20


@dataclass(frozen=True, slots=True)
class Serving:
    """What a request needs when a client, not the run, chooses how it is sampled."""

    policy_temperature: float  # of the distribution that is being trained
    top_p: float = 1.0
    alternatives: int = 0  # how many of the likeliest tokens to report at each position
    listener: Callable[["Completion"], bool] | None = None  # is shown the reply as it grows, and True ends it


@dataclass(frozen=True, slots=True)
class Request:
    prompt_ids: list[int]
    max_new_tokens: int
    temperature: float  # 0 is greedy
    seed: tuple[int, ...]  # names the request's own random stream
    conversation: Hashable | None = None  # a later request under the same key extends this one and its reply
    serving: Serving | None = None


@dataclass(slots=True)
class Completion:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # under the distribution that they were drawn from
    versions: list[int] = field(default_factory=list)
    truncated: bool = False
    policy_logprobs: list[float] = field(default_factory=list)  # this and the next only with `Serving`
    alternatives: list[list[tuple[int, float]]] = field(default_factory=list)


class Policy(Protocol):
    async def generate(self, request: Request) -> Completion: ...

    def end(self, conversation: Hashable) -> None:
        """Frees what was kept for the conversation's next request."""


@dataclass
class Turn:
    prompt: str
    text: str
    prompt_ids: list[int]  # what this turn added to the context before the reply
    completion_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    reward: float | None = None  # what the environment gave for this turn
    truncated: bool = False
    drawn_logprobs: list[float] | None = None  # if a client's temperature or top-p made them differ from `logprobs`
    teacher_prompt_ids: list[int] | None = None  # what the teacher sees in place of `prompt_ids`


@dataclass
class Episode:
    task_id: str
    group: int
    member: int
    turns: list[Turn] = field(default_factory=list)
    reward: float | None = None  # None until scored, and for good if scoring failed
    success: bool = False
    truncated: bool = False
    limit: str | None = None  # the setting that cut it short
    last_observation: str | None = None  # what answered the last reply
    status: Status = "pending"
    reason: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    extra: Json = field(default_factory=dict)

    @property
    def policy_version(self) -> int | None:
        """The oldest version that sampled any of its tokens."""
        return next((turn.versions[0] for turn in self.turns if turn.versions), None)

    @property
    def text(self) -> str:
        """The last reply."""
        return self.turns[-1].text if self.turns else ""

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.completion_ids) for turn in self.turns)

    def fail(self, reason: str) -> None:
        self.status, self.reason, self.reward, self.success = "failed", reason, None, False

    def to_json(self) -> Json:
        return {"policy_version": self.policy_version, **vars(self), "turns": [vars(turn) for turn in self.turns]}

    @staticmethod
    def from_json(record: Json) -> "Episode":
        stored = {key: value for key, value in record.items() if key != "policy_version"}
        stored["turns"] = [Turn(**turn) for turn in record["turns"]]
        return (ControlEpisode if "steps" in record else Episode)(**stored)


@dataclass
class ControlEpisode(Episode):
    """Of a Gymnasium or PettingZoo environment. Its steps are counted, not kept."""

    steps: int = 0
    first_version: int = 0

    @property
    def policy_version(self) -> int:
        return self.first_version

    def to_json(self) -> Json:
        return {key: value for key, value in super().to_json().items() if key != "first_version"}


class PolicyShape(NamedTuple):
    observations: int
    actions: int
    continuous: bool


@dataclass(slots=True)
class Group:
    """Episodes of one task, whose rewards are compared with each other."""

    id: int
    task: Task
    episodes: list[Episode]
    task_number: int = 0  # the task's place in the curriculum
    lost: bool = False  # with the worker that played it, which says nothing about the environment

    @property
    def scored(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.reward is not None]

    @property
    def rewards(self) -> list[float]:
        return [episode.reward for episode in self.episodes if episode.reward is not None]

    @property
    def rewards_differ(self) -> bool:
        return len(set(self.rewards)) > 1

    def teaches(self, distils: bool) -> bool:
        return self.rewards_differ or (distils and len(self.scored) > 1)

    def settle(self, status: Status, reason: str | None = None) -> None:
        for episode in self.scored:
            episode.status, episode.reason = status, reason

    @classmethod
    def of(cls, group_id: int, task: Task, size: int, task_number: int = 0) -> Self:
        return cls(group_id, task, [Episode(task.id, group_id, member) for member in range(size)], task_number)

    def to_json(self) -> Json:
        return {"id": self.id, "task": self.task_number, "episodes": [episode.to_json() for episode in self.episodes]}

    @classmethod
    def from_json(cls, record: Json, tasks: Sequence[Task]) -> Self:
        episodes = [Episode.from_json(each) for each in record["episodes"]]
        return cls(record["id"], tasks[record["task"]], episodes, record["task"])
