"""`rlrollout report`: one HTML page that needs no other file."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from rlrollout.config.paths import absolute
from rlrollout.errors import InputError, not_found
from rlrollout.report import charts
from rlrollout.report.charts import Chart, Curve, Point, averaged
from rlrollout.report.transcripts import Transcript, transcripts
from rlrollout.store.discovery import newest_run
from rlrollout.store.files import write_atomically
from rlrollout.store.run_folder import RunFolder
from rlrollout.types import Json

_MOST_RUNS = 8  # there are as many colours
_TRANSCRIPT_BYTES = 6_000_000
_LONGEST_CONFIG = 50_000
_PHASES = {"sample": "sampling", "env": "environment", "learn": "learning", "wait": "evals and saving"}


@dataclass
class _Shown:
    name: str
    summary: Json
    config: str
    metrics: list[Json]
    evals: list[Json]
    best_step: int | None
    pairs: list[tuple[Transcript, Transcript]]
    episodes: list[Transcript]

    @property
    def episode_count(self) -> int:
        return sum(step["episodes"] for step in self.metrics)

    @property
    def seconds(self) -> float:
        return sum(step["step_seconds"] for step in self.metrics)


def write_report(runs: str | Path | Sequence[str | Path] = (), out: str | Path | None = None) -> Path:
    """With no run, the newest. The page goes to `report.html` in the first run, unless `out` is given."""
    folders = [_open(name) for name in ([runs] if isinstance(runs, str | Path) else runs)] or [newest_run()]
    if len(folders) > _MOST_RUNS:
        raise InputError(f"A report compares up to {_MOST_RUNS} runs.")
    destination = absolute(out) if out else folders[0].path / "report.html"
    if destination.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out: '{out}' must end in .html.")
    unique = len({folder.path.name for folder in folders}) == len(folders)
    shown = [
        _Shown(
            folder.path.name if unique else str(Path(*folder.path.parts[-2:])),
            folder.summary(),
            folder.config_file.read_text(encoding="utf-8")[:_LONGEST_CONFIG],
            folder.metrics(),
            folder.evals(),
            folder.best_step(),
            *transcripts(folder, _TRANSCRIPT_BYTES // len(folders)),
        )
        for folder in folders
    ]
    loader = jinja2.PackageLoader("rlrollout.report", "assets")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    script = loader.get_source(pages, "search.js")[0]
    page = pages.get_template("page.html").render(
        runs=shown,
        charts=[chart for chart in _charts(shown) if chart.curves],
        frame=charts,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    try:  # a transcript is no more public than its run
        write_atomically(
            destination,
            page.encode(errors="backslashreplace").decode(),
            private=any(each.is_private() for each in folders),
        )
    except OSError as error:
        raise InputError(f"Cannot write '{destination}': {error.strerror}. Choose another place with --out.") from None
    return destination


def _open(name: str | Path) -> RunFolder:
    folder = RunFolder(absolute(name))
    if not folder.path.exists():
        raise not_found("Run", folder.path)
    if not (folder.exists() and folder.config_file.exists()):
        raise InputError(f"'{name}' is not a run folder.")
    folder.manifest()
    return folder


def _charts(runs: list[_Shown]) -> list[Chart]:
    def by_run(points: Callable[[_Shown], list[Point]]) -> list[Curve]:
        return [Curve(run.name, number, points(run)) for number, run in enumerate(runs)]

    def training(key: str) -> list[Curve]:
        return by_run(lambda run: averaged(run.metrics, lambda step: [step.get(key)], band=False))

    def curriculum(key: str) -> list[Curve]:
        return by_run(lambda run: averaged(run.metrics, lambda step: [step.get("curriculum", {}).get(key)], band=False))

    def successes(evals: list[Json], tier: str | None = None) -> list[Point]:
        parts = ((each["step"], each.get("by_tier", {}).get(tier) if tier else each) for each in evals)
        points = [Point(step, part["success_rate"], *part["success_ci"]) for step, part in parts if part]
        return points[:: -(len(points) // 300 + 1)][::-1]

    def phase(run: _Shown, key: str) -> list[Point]:
        return averaged(run.metrics, lambda step: [step.get(f"{key}_seconds")], band=False)

    def rewards(step: Json) -> list[float | None]:
        return list(step.get("group_rewards") or [step["reward_mean"]])

    result = [
        Chart("Held-out success, with its 95% interval", by_run(lambda run: successes(run.evals)), ".0%"),
        Chart("Training reward, with its 95% interval", by_run(lambda run: averaged(run.metrics, rewards, band=True))),
        Chart("Held-out reward", by_run(lambda run: averaged(run.evals, lambda e: [e["reward_mean"]], band=False))),
        Chart("Training success", training("success_rate"), ".0%"),
        Chart("Groups with unequal rewards", training("useful_group_share"), ".0%"),
        Chart("Staleness of the oldest episode, in versions", training("staleness_max"), whole=True),
        Chart("Entropy", training("entropy")),
        Chart("Gradient norm", training("grad_norm")),
        Chart("Sampler-learner gap", training("logprob_gap"), ".2g"),
        Chart("Curriculum: the tier in play", curriculum("tier_number"), whole=True),
        Chart("Curriculum: skills mastered", curriculum("mastered"), whole=True),
    ]
    for run in runs:
        of_run = f": {run.name}" if runs[1:] else ""
        tiers = list(run.evals[-1].get("by_tier", {}))[:_MOST_RUNS] if run.evals else []
        by_tier = [Curve(tier, number, successes(run.evals, tier)) for number, tier in enumerate(tiers)]
        phases = [Curve(name, number, phase(run, key)) for number, (key, name) in enumerate(_PHASES.items())]
        result += [Chart(f"Held-out success by tier{of_run}", by_tier, ".0%"), Chart(f"Seconds a step{of_run}", phases)]
    return result
