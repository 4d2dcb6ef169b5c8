"""`env.kind: dataset`: prompts from a file, one reply each, scored by reward functions."""

import asyncio
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from rlrollout.config.schema import Config
from rlrollout.envs.rewards.scorer import Scorer
from rlrollout.envs.tasks import TaskSets, load_task_sets, make_task
from rlrollout.types import Episode, Task

if TYPE_CHECKING:
    from rlrollout.model.chat import Chat


class DatasetEnvironment:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=config.run.steps, epoch=0.0)
        self._scorer = Scorer(config.env, self.trainer_state)

    async def load_tasks(self) -> TaskSets:
        tasks = await asyncio.to_thread(load_task_sets, self._config.env, self._config.eval.tasks > 0)
        await self._scorer.check(tasks.train + tasks.held_out)
        return tasks

    def make_tasks(self, label: str, rows: Iterable[str | Mapping[str, Any]], first_number: int = 1) -> list[Task]:
        """From rows as in a task file, or bare prompts."""
        return [
            make_task(
                f"{label} {number}", {"prompt": row} if isinstance(row, str | list) else row, self._config.env.system
            )
            for number, row in enumerate(rows, first_number)
        ]

    async def check_tasks(self, tasks: list[Task]) -> None:
        await self._scorer.check(tasks)

    def use_tokens_of(self, chat: "Chat") -> None:
        self._scorer.use_tokens_of(chat)

    async def score(self, task: Task, episodes: list[Episode]) -> None:
        await self._scorer.score(task, episodes)

    async def close(self) -> None:
        await self._scorer.close()
