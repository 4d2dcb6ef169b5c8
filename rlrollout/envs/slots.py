"""A pool of places, each of which holds one episode at a time."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable
from functools import partial

from rlrollout.errors import InputError
from rlrollout.types import Action, Observation, Task


class Slot(ABC):
    """A fault raises `EpisodeError`, and the next reset repairs the slot. So it does after a cancelled call."""

    @abstractmethod
    async def reset(self, task: Task) -> Observation: ...

    @abstractmethod
    async def step(self, action: Action) -> Observation: ...

    async def finish(self) -> Observation:
        """Ends an episode that a limit cut short, with whatever reward is due at the end."""
        return Observation(done=True, stopped=True)

    async def solution(self) -> list[Action] | None:
        """After a reset: replies that solve the task, if the environment knows any."""
        return None

    async def close(self) -> None:
        return None


class SlotPool:
    def __init__(self, slots: Iterable[Slot]) -> None:
        self.slots = list(slots)
        self._idle = self.slots[::-1]  # a stack, so that slots which were never needed never start
        self._turn, self._returned = asyncio.Lock(), asyncio.Event()

    @property
    def busy(self) -> int:
        return len(self.slots) - len(self._idle)

    async def take(self, count: int) -> list[Slot]:
        """All at once, and in the order of asking, so that two groups never hold half of what each needs."""
        require_room(len(self.slots), count)
        async with self._turn:
            while len(self._idle) < count:
                self._returned.clear()
                await self._returned.wait()
            return [self._idle.pop() for _ in range(count)]

    def give_back(self, slot: Slot, _: object = None) -> None:
        self._idle.append(slot)
        self._returned.set()

    async def run[Result](self, slots: list[Slot], jobs: Iterable[Awaitable[Result]]) -> list[Result]:
        """Runs a job in each taken slot. A slot comes back as soon as its own job ends, however it ends."""
        tasks = [asyncio.ensure_future(job) for job in jobs]
        for slot, task in zip(slots, tasks, strict=True):
            task.add_done_callback(partial(self.give_back, slot))
        return await all_or_none(tasks)

    async def close(self) -> None:
        await asyncio.gather(*(slot.close() for slot in self.slots), return_exceptions=True)


def require_room(pool_size: int, group_size: int) -> None:
    if pool_size < group_size:
        raise InputError(
            f"A pool of {pool_size} is too small for a group of {group_size}, whose members run at once. "
            "Raise env.pool_size or lower rollout.group_size."
        )


async def all_or_none[Result](work: Iterable[Awaitable[Result]]) -> list[Result]:
    """Like `gather`, except that after an error or a cancellation nothing is left running."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        raise
