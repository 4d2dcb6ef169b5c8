"""Work on threads of its own."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from rlrollout.errors import RunError, describe
from rlrollout.model.allocator import give_back_freed_memory, reuse_freed_memory


class Background:
    """An event loop, so that blocking calls work from scripts and notebooks alike."""

    def __init__(self) -> None:
        reuse_freed_memory()
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="rlrollout", daemon=True)
        self._thread.start()

    def submit[Result](self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def close(self) -> None:
        self.submit(_cancel_others()).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
        give_back_freed_memory()


class DaemonThread:
    """Runs one job at a time. Unlike an executor's thread, it does not keep the process alive if a job hangs."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._last: Future[Any] | None = None
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    @property
    def busy(self) -> bool:
        return self._last is not None and not self._last.done()

    async def run[Result](self, work: Callable[[], Result]) -> Result:
        self._jobs.put((work, outcome := Future[Result]()))
        self._last = outcome
        return await asyncio.wrap_future(outcome)

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        for work, outcome in iter(self._jobs.get, None):
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work())
                except BaseException as error:
                    outcome.set_exception(RunError(describe(error)) if isinstance(error, SystemExit) else error)


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
