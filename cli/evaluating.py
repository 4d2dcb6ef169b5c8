"""`rlrollout eval`."""

import json
from contextlib import closing

import typer

from rlrollout.errors import InputError, RunError
from rlrollout.orchestrator.background import Background
from rlrollout.orchestrator.evaluation import EvalRequest, run_request
from rlrollout.orchestrator.progress import Progress
from rlrollout.types import Json

from . import wording
from .dashboard import activity_bar
from .signals import stopping_on_signal
from .terminal import printable, say
from .watching import watch

GATE_MISSED = 3


def run_evaluation(request: EvalRequest, as_json: bool, min_success: float | None, max_drop: float | None) -> None:
    if min_success is not None and not 0 <= min_success <= 1:
        raise InputError(f"--min-success is a share from 0 to 1, such as 0.9, not {min_success:g}.")
    if max_drop is not None and not (request.against and 0 <= max_drop <= 1):
        raise InputError("--max-drop is a share from 0 to 1, such as 0.02, and needs --against.")
    progress = Progress()
    with closing(Background()) as background, stopping_on_signal(lambda: False):
        outcome = background.submit(run_request(request, progress))
        watch(progress, outcome.done, lambda: activity_bar(progress), keep=False)
    result = outcome.result()
    print(json.dumps(result) if as_json else printable(_report(result)))
    if min_success is not None and result["success_rate"] < min_success:
        say(f"the success rate, {result['success_rate']:.1%}, is below {min_success:.1%}.", "Gate missed", "bold red")
        raise typer.Exit(GATE_MISSED)
    if max_drop is not None and (drop := -result["against"]["difference"]) > max_drop + 1e-9:
        say(f"the success rate is {100 * drop:.1f} points below that of the other target.", "Gate missed", "bold red")
        raise typer.Exit(GATE_MISSED)
    if not result["scored"]:
        raise RunError(f"Every episode failed. {next(iter(result['errors']))}")


def _report(result: Json) -> str:
    rows = _rows("target", result)
    if saved := result.get("saved"):
        rows += [("", ""), *_rows("as saved", saved | {"target": "with the run's own rewards"})]
    if other := result.get("against"):
        low, high = (100 * bound for bound in other["difference_ci"])
        rows += [
            ("", ""),
            *_rows("against", other),
            ("", ""),
            ("difference", f"{100 * other['difference']:+.1f} points (95% CI {low:+.1f} to {high:+.1f})"),
            ("tasks", f"{other['wins']} better, {other['losses']} worse, {other['ties']} the same"),
            ("sign test", f"p = {other['p_value']:.2g}"),
        ]
    return "\n".join(f"{label:<12}{value}".rstrip() for label, value in rows)


def _rows(role: str, result: Json) -> list[tuple[str, str]]:
    rows = [(role, result["target"]), ("success", wording.success(result))]
    if len(result["pass_at_k"]) > 1:
        rows += [(f"pass@{k}", f"{rate:.1%}") for k, rate in result["pass_at_k"].items()]
    for tier, part in result.get("by_tier", {}).items():
        rows.append(("", f"tier {tier}: {wording.success(part)} of {part['tasks']} tasks"))
    if unseen := result.get("unseen"):
        rows.append(
            ("unseen", f"{wording.success(unseen)} of {unseen['tasks']} further tasks, from untrained templates")
        )
    reward = wording.figure(result["reward_mean"])
    if result["failed"]:
        reward += f" over those scored, {wording.figure(result['reward_mean_all'])} with failures as 0"
    return [
        *rows,
        ("reward", reward),
        ("truncated", wording.figure(result["truncated_share"], ".1%")),
        (
            "episodes",
            f"{result['episodes']} on {result['tasks']} tasks: {result['scored']} scored, {result['failed']} failed",
        ),
        *(("error", f"{count} x {reason}") for reason, count in result["errors"].items()),
    ]
