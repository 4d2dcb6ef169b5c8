"""The live view of a run."""

from collections.abc import Callable

from rich import box
from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rlrollout.orchestrator.progress import Progress
from rlrollout.types import Episode, Json

from . import wording
from .terminal import one_line
from .wording import figure

_WIDE = 110
_LINES_BESIDE_STEPS = 19

# A wide heading, a narrow heading, and the cell.
_STEP_COLUMNS: list[tuple[str, str, Callable[[Json], str]]] = [
    ("step", "step", lambda step: str(step["step"])),
    ("reward", "reward", lambda step: figure(step["reward_mean"])),
    ("success", "success", lambda step: figure(step["success_rate"], ".0%")),
    ("grad norm", "grad", lambda step: figure(step["grad_norm"], ".3g")),
    ("useful groups", "useful", lambda step: figure(step.get("useful_group_share"), ".0%")),
    ("truncated", "trunc", lambda step: figure(step["truncated_share"], ".0%")),
    ("errors", "errors", lambda step: str(step["episodes_failed"])),
    ("staleness", "stale", lambda step: str(step["staleness_max"])),
    ("queue", "queue", lambda step: str(step["queue_depth"])),
    ("log-prob gap", "gap", lambda step: figure(step["logprob_gap"], ".2g")),
    ("seconds", "secs", lambda step: figure(step["step_seconds"], ".1f")),
]


def dashboard(progress: Progress, width: int, height: int) -> RenderableType:
    groups, workers = list(progress.recent_groups), progress.workers()
    beside = _LINES_BESIDE_STEPS + 2 * any("curriculum" in step for step in progress.metrics[-1:]) + bool(progress.url)
    listed = min(len(workers), max(2, height - beside - 3))
    beside += listed + 2 * bool(workers)  # their heading and footing take the place of two groups
    return Group(
        _heading(progress),
        activity_bar(progress),
        _steps(progress.metrics[-max(1, min(12, height - beside)) :], width >= _WIDE),
        _groups(groups[-2 if workers else -4 :]),
        *([_workers(workers, listed)] if workers else []),
        _notes(progress, groups[-1][1] if groups else []),
    )


def activity_bar(progress: Progress) -> RenderableType:
    done, total = (progress.done, progress.total) if progress.total else (progress.step, progress.steps or None)
    grid = Table.grid(padding=(0, 2))
    grid.add_row(ProgressBar(total, done, width=12), _line(wording.activity(progress), "dim"))
    return grid


def _line(text: str, style: str = "") -> Text:
    return Text(one_line(text), style, no_wrap=True, overflow="ellipsis")


def _heading(progress: Progress) -> Text:
    depth = progress.serving()["waiting_for"]["learner"] if progress.serving else progress.groups_ready
    return _line(
        f"step {progress.step}/{progress.steps}   policy version {progress.policy_version}"
        f"   queue depth {depth}   {figure(wording.throughput(progress.metrics[-6:]), '.0f')} {progress.sampled_unit}/s"
        f"   {wording.duration(progress.seconds_left)} left",
        "bold",
    )


def _table() -> Table:
    return Table(
        box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), collapse_padding=True, pad_edge=False, show_edge=False, expand=True
    )


def _steps(steps: list[Json], wide: bool) -> RenderableType:
    table = _table()
    for long, short, _ in _STEP_COLUMNS:
        table.add_column(long if wide else short, justify="right", no_wrap=True)
    for step in steps:
        table.add_row(*(cell(step) for _, _, cell in _STEP_COLUMNS), style="red" if step["episodes_failed"] else None)
    return Group("", table)


def _groups(groups: list[tuple[str, list[Episode]]]) -> RenderableType:
    table = _table()
    table.add_column("task", no_wrap=True, max_width=24)
    table.add_column("version", justify="right")
    table.add_column("group rewards", no_wrap=True, ratio=1)
    for task_id, episodes in groups:
        versions = [episode.policy_version for episode in episodes if episode.policy_version is not None]
        table.add_row(_line(task_id), str(min(versions, default="-")), Text(" ").join(map(_reward, episodes[:32])))
    return Group("", table)


def _workers(workers: list[Json], most: int) -> RenderableType:
    """With too many to list, those in trouble come first."""
    table = _table()
    for heading in ("worker", "state", "host", "in flight", "sampled for", "replaced"):
        table.add_column(heading, no_wrap=True)
    shown = sorted(workers, key=lambda worker: worker["state"] == "healthy")[:most]
    for worker in sorted(shown, key=lambda worker: worker["worker"]):
        cells = [worker[key] for key in ("worker", "state", "host", "in_flight")]
        cells += [wording.duration(worker["busy_seconds"]), worker["replacements"]]
        style = None if worker["state"] == "healthy" else "red"
        table.add_row(*(_line("-" if cell is None else str(cell)) for cell in cells), style=style)
    return Group("", table, *([_line(wording.workers(workers))] if len(shown) < len(workers) else []))


def _reward(episode: Episode) -> Text:
    if episode.reward is None:
        return Text(" fail", "red")
    return Text(figure(episode.reward, ".2f").rjust(5), "green" if episode.success else "")


def _notes(progress: Progress, episodes: list[Episode]) -> RenderableType:
    grid = Table.grid(padding=(0, 1), expand=True)
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(ratio=1, no_wrap=True)
    if progress.url:
        grid.add_row("serving", _line(progress.url))
    if evals := progress.evals:
        shown = evals if len(evals) <= 3 else [evals[0], *evals[-2:]]
        grid.add_row(
            "held out", _line(" > ".join(f"{each['success_rate']:.0%} at step {each['step']}" for each in shown))
        )
    if progress.metrics and (curriculum := progress.metrics[-1].get("curriculum")):
        grid.add_row("curriculum", _line(wording.curriculum(curriculum)))
        weak = (f"{name} {rate:.0%}" for name, rate in curriculum["weak_spots"].items())
        grid.add_row("weak spots", _line(", ".join(weak) or "none"))
    if sample := next((episode for episode in episodes if episode.turns), None):
        grid.add_row("prompt", _line(sample.turns[-1].prompt[:400]))
        grid.add_row("reply", _line(sample.text[:400], "cyan"))
    return Group("", grid)
