"""`rlrollout train`."""

import os
import shlex
from pathlib import Path

import typer

from rlrollout.config.loading import dump_config
from rlrollout.orchestrator.run import Run
from rlrollout.types import Json

from . import wording
from .dashboard import dashboard
from .signals import stopping_on_signal
from .terminal import console, printable, say
from .watching import watch


def check_training(run: Run) -> None:
    with run:
        print(dump_config(run.check()), end="")


def run_training(run: Run) -> None:
    with run:

        def stop() -> bool:
            run.stop()
            return run.progress.model_ready

        def finished() -> bool:
            if signals and not announced:
                announced.append(True)
                say("Saving before stopping. Press Ctrl-C again to quit without saving.")
            return run.done

        announced: list[bool] = []
        with stopping_on_signal(stop) as signals:
            watch(run.start().progress, finished, lambda: dashboard(run.progress, *console.size), keep=True)
    summary = run.wait()
    print(printable(_closing_words(summary)))
    if signals:
        say(f"Go on with: {shlex.join(['rlrollout', 'train', os.path.relpath(run.path / 'config.yaml'), '--resume'])}")
        raise typer.Exit(signals[0])


def _closing_words(summary: Json) -> str:
    ending = {"mastered": "Mastered the tasks", "stopped": "Stopped and saved"}.get(summary["status"], "Completed")
    if summary["status"] == "stopped" and not (Path(summary["run_dir"]) / "checkpoints").exists():
        ending = "Stopped during the warm start, with nothing saved,"
    counts = ", ".join(f"{count} {status}" for status, count in summary["episodes"].items())
    lines = [
        f"{ending} at step {summary['step']}, after {wording.duration(summary['seconds'])}.",
        f"Episodes: {counts}.",
    ]
    if spent := summary["time"]:
        lines.append(f"Most time ({spent['share']:.0%}) went to {spent['bottleneck']}. {spent['advice']}")
    evals = {result["step"]: result for result in (summary["first_eval"], summary["last_eval"]) if result}
    lines += [f"Held-out success at step {step}: {wording.success(result)}" for step, result in evals.items()]
    if (best := summary["best_eval"]) and best["success_rate"] > summary["last_eval"]["success_rate"]:
        lines.append(f"The best checkpoint is of step {best['step']}: {wording.success(best)}. Use it with --best.")
    return "\n".join([*lines, f"Run: {summary['run_dir']}"])
