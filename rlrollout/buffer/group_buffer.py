"""Whole groups, from admission to training, within the staleness bound.

A group admitted while the sampler holds version p must be trained by a learner at version p + max_staleness at the
latest: its deadline. Groups are admitted, and batches taken, only so that every deadline can still be met.
"""

from dataclasses import dataclass

from rlrollout.config.schema import RolloutConfig
from rlrollout.types import Group


@dataclass
class _Entry:
    group: Group
    deadline: int
    ready: bool = False


class GroupBuffer:
    def __init__(self, config: RolloutConfig, steps: int) -> None:
        self._batch_size, self._max_staleness, self._steps = config.groups_per_step, config.max_staleness, steps
        self._max_refills = config.refills
        self._entries: dict[int, _Entry] = {}  # oldest first
        self.discarded = 0  # groups that gave up their place since the last batch

    @property
    def ready(self) -> list[Group]:
        return [entry.group for entry in self._entries.values() if entry.ready]

    @property
    def running(self) -> list[Group]:
        return [entry.group for entry in self._entries.values() if not entry.ready]

    def free_places(self, sampler_version: int, next_version: int) -> int:
        """How many groups may start, if the next batch goes to the learner at `next_version`."""
        later_batches = min(sampler_version + self._max_staleness, self._steps - 1) - next_version
        if later_batches < 0:
            return 0
        return max(0, self._wanted() + later_batches * self._batch_size - len(self._entries))

    def admit(self, group: Group, sampler_version: int) -> None:
        self._entries[group.id] = _Entry(group, sampler_version + self._max_staleness)

    def finish(self, group: Group) -> None:
        self._entries[group.id].ready = True

    def discard(self, group: Group) -> None:
        del self._entries[group.id]
        self.discarded += 1

    def take(self, version: int) -> list[Group] | None:
        """The oldest finished groups, or None if the learner at `version` has to wait."""
        batch = self.ready[: self._batch_size]
        if len(batch) < self._wanted():
            return None
        taken = {group.id for group in batch}
        deadlines = sorted(entry.deadline for key, entry in self._entries.items() if key not in taken)
        if any(count > (deadline - version) * self._batch_size for count, deadline in enumerate(deadlines, 1)):
            return None  # a slow group needs a place in this batch
        self.remove(batch)
        return batch

    def remove(self, batch: list[Group]) -> None:
        for group in batch:
            del self._entries[group.id]
        self.discarded = 0

    def _wanted(self) -> int:
        """Past the cap, a discarded group is not replaced and the batch shrinks, though never to nothing."""
        return max(1, self._batch_size - max(0, self.discarded - self._max_refills))
