"""Follows work that runs in the background: a live view on a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable

from rich.console import RenderableType
from rich.live import Live

from rlrollout.orchestrator.progress import Progress

from . import wording
from .terminal import console, say

HEARTBEAT_SECONDS = 30.0
_POLL_SECONDS = 0.05
_REDRAW_SECONDS = 0.5


def watch(progress: Progress, finished: Callable[[], bool], draw: Callable[[], RenderableType], *, keep: bool) -> None:
    """With `keep`, the last frame stays on the terminal."""
    lines = _PlainLines(progress)
    # While the model loads, the terminal belongs to the download's own progress bars.
    while not finished() and not (console.is_interactive and progress.model_ready):
        lines.update()
        time.sleep(_POLL_SECONDS)
    if not (console.is_interactive and progress.model_ready):
        lines.update()
        return
    with Live(console=console, get_renderable=draw, auto_refresh=False, transient=not keep) as live:
        drawn = 0.0
        while not finished():
            if time.monotonic() - drawn >= _REDRAW_SECONDS:
                live.refresh()
                drawn = time.monotonic()
            time.sleep(_POLL_SECONDS)


class _PlainLines:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._steps = self._evals = 0
        self._announced: set[str] = set()
        self._last_line = time.monotonic()

    def update(self) -> None:
        progress = self._progress
        activity = progress.activity
        for notice in (
            activity.startswith(("loading", "starting", "joining")) and activity,
            progress.folder and f"writing to {progress.folder}",
            progress.url and f"serving at {progress.url}",
        ):
            if notice and notice not in self._announced:
                self._announced.add(notice)
                self._say(notice)
        steps, evals = progress.metrics[self._steps :], progress.evals[self._evals :]
        self._steps, self._evals = self._steps + len(steps), self._evals + len(evals)
        news = [(step["step"], wording.step_line(step, progress)) for step in steps]
        news += [(result["step"], wording.eval_line(result)) for result in evals]
        for _, line in sorted(news, key=lambda entry: entry[0]):
            self._say(line)
        if time.monotonic() - self._last_line >= HEARTBEAT_SECONDS and not console.is_interactive:
            self._say(f"still {wording.activity(progress)}")

    def _say(self, line: str) -> None:
        say(line)
        self._last_line = time.monotonic()
