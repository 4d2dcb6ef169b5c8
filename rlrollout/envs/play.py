"""One episode in a slot."""

import math

from rlrollout.envs.slots import Slot
from rlrollout.errors import EpisodeError
from rlrollout.types import Action, Message, Observation, Task, as_messages, with_system


class Play:
    """Keeps the score, and refuses a step after the end."""

    def __init__(self, slot: Slot, *, levels: bool = False) -> None:
        """With `levels`, each reward is the score so far, and becomes the change in it."""
        self.slot, self._levels = slot, levels
        self.observation = Observation()
        self.opening: list[Message] = []
        self.success: bool | None = None
        self.steps = 0
        self.rewards: list[float] = []

    @property
    def done(self) -> bool:
        return self.observation.done

    @property
    def reward(self) -> float | None:
        # Rounded, so that two ways to the same score do not differ in their last bit and look worth learning from.
        return round(math.fsum(self.rewards), 12) if self.rewards else None

    async def reset(self, task: Task) -> Observation:
        self.observation = await self.slot.reset(task)
        if self.done:
            raise EpisodeError("The environment's reset gave an episode that is done already")
        self.opening = _opening(task, self.observation)
        return self.observation

    async def step(self, action: Action) -> Observation:
        if self.done:
            raise EpisodeError("The episode is done, and takes no more steps")
        self.steps += 1
        return self._record(await self.slot.step(action))

    async def finish(self) -> Observation:
        return self._record(await self.slot.finish())

    def _record(self, observation: Observation) -> Observation:
        if observation.reward is not None and self._levels:
            observation.reward -= self.reward or 0.0
        if observation.bonus is not None:
            observation.reward = (observation.reward or 0.0) + observation.bonus
        if observation.reward is not None:
            if not math.isfinite(observation.reward):
                raise EpisodeError(f"The environment gave the reward {observation.reward}")
            self.rewards.append(observation.reward)
        if observation.success is not None:
            self.success = observation.success
        self.observation = observation
        return observation


def _opening(task: Task, observation: Observation) -> list[Message]:
    """The task's prompt, and then what the reset showed, unless that repeats the prompt."""
    prompt, shown = as_messages(task.prompt), as_messages(observation.content)
    if prompt and shown and prompt[-1]["role"] == "user":
        *prompt, last = prompt
        if last["content"] not in observation.text:
            joined = shown[0]["role"] == "user"
            if joined:
                gap = "" if last["content"][-1].isspace() or shown[0]["content"][:1].isspace() else "\n\n"
                last = {**last, "content": last["content"] + gap + shown[0]["content"]}
            shown = [last, *shown[joined:]]
    messages = shown if shown[: len(prompt)] == prompt else prompt + shown
    if any(message["role"] == "system" for message in shown):
        messages = sorted(messages, key=lambda message: message["role"] != "system")
    return with_system(messages, task.system) if messages else as_messages(task.system or "")
