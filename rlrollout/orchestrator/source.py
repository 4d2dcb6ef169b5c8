"""Where the loop's batches come from: a curriculum's tasks, a proxy's conversations, or Gymnasium environments."""

from typing import Protocol

from rlrollout.types import Group, Json


class Source[Batch](Protocol):
    def restore(self, state: Json, keep_ready: bool) -> None: ...

    async def start(self) -> None:
        """The folder is ready, and any warm start is over."""

    async def next_batch(self, version: int, sampler_version: int) -> Batch: ...

    def settle_batch(self, failure: str | None = None) -> None: ...

    def report(self, batch: Batch, trained_version: int) -> tuple[Json, list[Group]]:
        """The step's metrics, and its groups that are still to be written."""

    def counts(self) -> dict[str, int]: ...

    def state(self) -> Json: ...

    async def halt(self) -> None: ...

    def leftovers(self) -> list[Group]:
        """After `halt`: the groups that no step covers, and that are still to be written."""
