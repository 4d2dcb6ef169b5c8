"""`rlrollout check`."""

import json
from contextlib import closing

import typer

from rlrollout.orchestrator.background import Background
from rlrollout.orchestrator.checkup import check_learning
from rlrollout.orchestrator.progress import Progress
from rlrollout.types import Json

from .dashboard import activity_bar
from .signals import stopping_on_signal
from .terminal import one_line, printable
from .watching import watch
from .wording import duration, figure

_SHOWN_CHARACTERS, _SHOWN_TURNS = 200, 4


def run_check(config: str, overrides: list[str], groups: int, as_json: bool) -> None:
    progress = Progress()
    with closing(Background()) as background, stopping_on_signal(lambda: False):
        outcome = background.submit(check_learning(config, overrides, groups, progress))
        watch(progress, outcome.done, lambda: activity_bar(progress), keep=False)
    result = outcome.result()
    print(json.dumps(result) if as_json else printable(_report(result)))
    if result["can_learn"] is False:
        raise typer.Exit(1)


def _report(result: Json) -> str:
    rows = []
    for sample in result["samples"]:
        rows.append(("episode", f"{one_line(sample['task_id'])}, reward {figure(sample['reward'])}"))
        for turn in sample["turns"][:_SHOWN_TURNS]:
            rows += [("  prompt", _shortened(turn["prompt"])), ("  reply", _shortened(turn["text"]))]
    low, high = map(figure, result["reward_range"] or (None, None))
    on_gpu = f", and {result['peak_gpu_memory_gb']:.1f} GB on the GPU" if result["peak_gpu_memory_gb"] else ""
    rows += [
        ("", ""),
        ("reward", f"{figure(result['reward_mean'])} on average, from {low} to {high}"),
        ("spread", f"{figure(result['reward_spread'])} within a group"),
        ("success", figure(result["success_rate"], ".0%")),
        ("truncated", figure(result["truncated_share"], ".0%")),
        ("episodes", f"{result['episodes']} in {result['groups']} groups, {result['failed']} failed"),
        *(("error", f"{count} x {reason}") for reason, count in result["errors"].items()),
        ("memory", f"{result['peak_memory_gb']:.1f} GB at its peak{on_gpu}"),
    ]
    if result["step_seconds"] is not None:
        steps = f"about {result['step_seconds']:.1f} s a step, and {duration(result['run_seconds'])} in all"
        rows.append(("time", f"{steps}, without evals and any warm start"))
    rows += [("warning", warning) for warning in result["warnings"]]
    return "\n".join([*(f"{label:<12}{value}".rstrip() for label, value in rows), "", result["verdict"]])


def _shortened(text: str) -> str:
    return one_line(text[:_SHOWN_CHARACTERS]) + ("..." if text[_SHOWN_CHARACTERS:] else "")
