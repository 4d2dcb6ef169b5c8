"""`env.kind: dataset`: prompts from a file, one reply each, scored by reward functions."""

from rlrollout.envs.base import Environment
from rlrollout.envs.rewards.text import alternatives, as_text
from rlrollout.envs.slots import Slot, SlotPool
from rlrollout.envs.tasks import TaskSets
from rlrollout.types import Action, Observation, Task


class _OneReply(Slot):
    def __init__(self, reward: float | None) -> None:
        self._reward = reward

    async def reset(self, task: Task) -> Observation:
        self._answers = alternatives(task.columns.get("answer"))
        return Observation()

    async def step(self, action: Action) -> Observation:
        return Observation(reward=self._reward, done=True)

    async def solution(self) -> list[Action] | None:
        return [Action(as_text(self._answers[0]))] if self._answers else None


class DatasetEnvironment(Environment):
    single_turn = True

    async def make_pool(self, size: int, tasks: TaskSets) -> SlotPool:
        return SlotPool(_OneReply(None if self.config.env.reward else 0.0) for _ in range(size))

    def pool_size(self) -> int:
        """Enough that the sampler's batch is the only limit."""
        return self.config.env.pool_size or 2 * max(self.config.sampler.max_batch, self.config.rollout.group_size)
