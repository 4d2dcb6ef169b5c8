"""Synchronous parallel sampling: all workers sample at once, round after round, until a budget of steps is met."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from rlrollout.batches import Batch, Sampled
from rlrollout.config.scaling import Budget
from rlrollout.orchestrator.crew import Crew, Member

_MOST_EMPTY_ROUNDS = 64

type Job[W] = Callable[[Member[W], int], Coroutine[Any, Any, Batch]]  # is also told how many workers there are


class Rounds[W]:
    """Nothing is dropped: a fragment that comes late, or is not needed, waits for the next call."""

    def __init__(self, crew: Crew[W]) -> None:
        self._crew = crew
        self._out: dict[int, asyncio.Task[Batch]] = {}  # by worker
        self.waiting: deque[Batch] = deque()

    async def sample(
        self, budget: Budget, job: Job[W], accept: Callable[[Batch], Batch] | None = None, *, carry_from: int = 0
    ) -> Sampled:
        """`accept` is shown each fragment as it joins, and returns the part that counts.

        A surplus of a version before `carry_from` would be too old next time, so it joins now.
        """
        deadline, wanted = time.monotonic() + budget.deadline, budget.steps or 1
        fragments: list[Batch] = []
        steps = rounds = empty_rounds = 0
        shortfall = None
        while True:
            self._gather()
            for _ in range(len(self.waiting)):
                fragment = self.waiting.popleft()
                if budget.steps and steps >= wanted and fragment.version >= carry_from:
                    self.waiting.append(fragment)
                    continue
                empty_rounds = 0 if fragment.env_steps else empty_rounds
                fragments.append(fragment := accept(fragment) if accept else fragment)
                steps += fragment.agent_steps if budget.agent_steps else fragment.env_steps
            if steps >= wanted:
                break
            if (left := deadline - time.monotonic()) <= 0 or empty_rounds >= _MOST_EMPTY_ROUNDS:
                cause = (
                    f"the deadline of {budget.deadline:g} s" if left <= 0 else f"{empty_rounds} empty rounds in a row"
                )
                shortfall = f"Sampling had {steps} of {wanted} steps after {cause}."
                break
            empty_rounds += await self._round(job, min(left, budget.round_timeout or left))
            rounds += 1
        return Sampled(fragments, rounds, sum(each.env_steps for each in self.waiting), shortfall)

    def forget_older_than(self, versions: int) -> None:
        self._gather()
        self.waiting = deque(each for each in self.waiting if self._crew.version - each.version <= versions)

    async def halt(self) -> None:
        self._gather(raising=False)
        for task in self._out.values():
            task.cancel()
        await asyncio.gather(*self._out.values(), return_exceptions=True)
        self._out.clear()

    async def _round(self, job: Job[W], timeout: float) -> bool:  # noqa: ASYNC109
        """A worker that is still out from an earlier round holds up no other. Returns whether any answered."""
        ends = time.monotonic() + timeout
        try:
            members = await asyncio.wait_for(self._crew.healthy(), timeout)
        except TimeoutError:
            return False
        idle = [member for member in members if member.number not in self._out]
        begun = {
            member.number: asyncio.create_task(_timed(job(member, len(members)), member.number)) for member in idle
        }
        self._out |= begun
        until = asyncio.FIRST_EXCEPTION if begun else asyncio.FIRST_COMPLETED
        done, _ = await asyncio.wait((begun or self._out).values(), timeout=ends - time.monotonic(), return_when=until)
        return bool(done)

    def _gather(self, raising: bool = True) -> None:
        for number in sorted(number for number, task in self._out.items() if task.done()):
            task = self._out.pop(number)
            if raising or not task.exception():
                self.waiting.append(task.result())


async def _timed(job: Coroutine[Any, Any, Batch], worker: int) -> Batch:
    began = time.monotonic()
    fragment = await job
    fragment.worker, fragment.seconds = worker, time.monotonic() - began
    return fragment
