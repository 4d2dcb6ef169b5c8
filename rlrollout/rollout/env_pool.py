"""The pool of environment connections and its curriculum, for those who bring their own model and trainer."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rlrollout.config.environments import OpenEnvConfig
from rlrollout.config.schema import CurriculumConfig
from rlrollout.config.validation import validate_section
from rlrollout.curriculum.choice import make_curriculum
from rlrollout.envs.openenv.remote import Remote
from rlrollout.envs.play import Play
from rlrollout.envs.slots import SlotPool, all_or_none
from rlrollout.envs.tasks import make_task, read_tasks, seed_tasks
from rlrollout.errors import EpisodeError, InputError, RunError, describe
from rlrollout.types import Action, Json, Message, Observation, Task, ToolCall


class Member:
    """One environment of a group, after its reset."""

    def __init__(self, number: int, play: Play, threshold: float) -> None:
        self.number, self.play, self._threshold = number, play, threshold
        self.error: str | None = None
        self.value: Any = None  # what the function given to `run_group` returned

    @property
    def messages(self) -> list[Message]:
        """The first prompt."""
        return self.play.opening

    @property
    def observation(self) -> Observation:
        return self.play.observation

    @property
    def done(self) -> bool:
        return self.play.done

    @property
    def reward(self) -> float | None:
        """The total so far, or None if the member failed."""
        return None if self.error else self.play.reward or 0.0

    @property
    def success(self) -> bool:
        flag = self.play.success
        return self.reward is not None and (self.reward >= self._threshold if flag is None else flag)

    async def step(self, reply: str) -> Observation:
        return await self._act(Action(reply))

    async def call_tool(self, name: str, arguments: Json) -> Observation:
        return await self._act(Action("", (ToolCall(name, arguments),)))

    async def _act(self, action: Action) -> Observation:
        try:
            return await self.play.step(action)
        except EpisodeError as error:
            self.error = str(error)
            raise


@dataclass
class ResetGroup:
    task: Task
    members: list[Member]
    started: bool = False


class EnvPool:
    def __init__(
        self,
        url: str | Sequence[str],
        size: int = 8,
        *,
        tasks: str | Path | Iterable[Mapping[str, Any]] | None = None,
        curriculum: Mapping[str, Any] | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        """`settings` are those under `env` in a config, and `curriculum` those under `curriculum`."""
        urls = [url] if isinstance(url, str) else list(url)
        self._config = config = validate_section("env", OpenEnvConfig, {"url": urls, "pool_size": size, **settings})
        if tasks is None:
            listed = seed_tasks(config, 0, config.seeds)
        elif isinstance(tasks, str | Path):
            listed = read_tasks("tasks", str(tasks), config)
        else:
            listed = [make_task(f"task {number}", row, config) for number, row in enumerate(tasks, 1)]
        if not listed:
            raise InputError("tasks is empty.")
        rules = validate_section("curriculum", CurriculumConfig, {"strategy": "tiered", **(curriculum or {})})
        self.size, self.curriculum = size, make_curriculum(listed, rules, config, seed)
        self._numbers: dict[int, int] = {}  # by the identity of each task that has been drawn
        self._remote = Remote(config)
        self._pool: SlotPool | None = None

    async def __aenter__(self) -> Self:
        self._pool = self._pool or await self._remote.open(self.size, self.curriculum.tasks[0])
        return self

    async def __aexit__(self, *_: object) -> None:
        pool, self._pool = self._pool, None
        if pool:
            await pool.close()

    def next_task(self) -> Task:
        number = self.curriculum.next_task()
        task = self.curriculum.tasks[number]
        self._numbers[id(task)] = number
        return task

    async def reset_group(self, task: Task | Mapping[str, Any], size: int | None = None) -> ResetGroup:
        """Waits for `size` connections, by default all, and resets each to the task. `run_group` gives them back."""
        task = task if isinstance(task, Task) else make_task("the task", task, self._config)
        if size is not None and size < 1:
            raise InputError("A group needs at least one member.")
        pool, levels = self._open_pool(), self._config.step_rewards == "last"
        slots = await pool.take(size or self.size)
        members = [Member(n, Play(slot, levels=levels), self._config.success_threshold) for n, slot in enumerate(slots)]

        async def reset(member: Member) -> None:
            try:
                await member.play.reset(task)
            except EpisodeError as error:
                member.error = str(error)

        try:
            await all_or_none(map(reset, members))
        except BaseException:
            for slot in slots:
                pool.give_back(slot)
            raise
        return ResetGroup(task, members)

    async def run_group(self, group: ResetGroup, play: Callable[[Member], Awaitable[Any]]) -> list[Member]:
        """Runs `play` on every member at once. An exception fails that member alone."""
        if group.started:
            raise InputError("This group has been run. Reset another.")
        group.started = True

        async def run(member: Member) -> None:
            try:
                if not member.error:
                    member.value = await play(member)
                if not member.error and not member.done:
                    await member.play.finish()
            except InputError:
                raise
            except Exception as error:
                member.error = describe(error)

        await self._open_pool().run([member.play.slot for member in group.members], map(run, group.members))
        return group.members

    def record_result(self, task: Task, members: Sequence[Member]) -> None:
        """Tells the curriculum how a group did. Failed members count neither way."""
        if id(task) not in self._numbers:
            raise InputError("Only a task from next_task can be recorded.")
        scored = [member for member in members if not member.error]
        taught = len({member.reward for member in scored}) > 1
        self.curriculum.record(self._numbers[id(task)], [member.success for member in scored], taught)

    def _open_pool(self) -> SlotPool:
        if self._pool is None:
            raise RunError("The pool is not open. Use it as: async with EnvPool(...) as pool.")
        return self._pool
