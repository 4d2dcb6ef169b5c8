"""The commands and their options. Each imports what it needs, so that `--help` is instant."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Train language-model agents with asynchronous reinforcement learning, from one YAML file.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Config overrides, such as run.steps=50.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Best = Annotated[bool, typer.Option("--best", help="Take the run's best checkpoint by held-out score, not its last.")]


class Template(StrEnum):
    DATASET = "dataset"
    MULTI_TURN = "multi-turn"


class Episodes(StrEnum):
    HELD_OUT = "held-out"
    TRAINING = "training"


class Precision(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("rlrollout"))
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A YAML file, or a shipped experiment such as quickstart.")],
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the run's last checkpoint, if it has one.")
    ] = False,
    resume_from: Annotated[
        int | None, typer.Option(metavar="STEP", min=0, help="Go back to an earlier checkpoint, and on from there.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything, and print the resolved config.")
    ] = False,
) -> None:
    """Train a model."""
    from rlrollout.orchestrator.run import Run

    from .terminal import reporting_errors
    from .training import check_training, run_training

    with reporting_errors():
        run = Run(config, overrides or [], resume=resume, resume_from=resume_from)
        (check_training if dry_run else run_training)(run)


@app.command("eval")
def evaluate(
    target: Annotated[
        str | None, typer.Argument(help="A run, a checkpoint or a config. By default, the newest run.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
    min_success: Annotated[
        float | None, typer.Option(help="Exit 3 if the success rate, from 0 to 1, is lower.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="TARGET", help="Compare with another model, task by task.")
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(help="Exit 3 if the success rate is more than this below that of --against.")
    ] = None,
    best: Best = False,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="Score an OpenAI-compatible endpoint on the target's tasks.")
    ] = None,
    endpoint_model: Annotated[str | None, typer.Option(metavar="NAME", help="Which of its models.")] = None,
    rescore: Annotated[
        Episodes | None, typer.Option(help="Score the run's saved episodes with env.reward, and play nothing.")
    ] = None,
) -> None:
    """Score a model on held-out tasks. For pass@k, add eval.samples=K."""
    from rlrollout.orchestrator.evaluation import EvalRequest

    from .evaluating import run_evaluation
    from .terminal import reporting_errors

    if target and "=" in target and not Path(target).exists():
        overrides = [target, *(overrides or [])]
        target = None
    with reporting_errors():
        request = EvalRequest(
            target, overrides or [], against, best, endpoint, endpoint_model, rescore.value if rescore else None
        )
        run_evaluation(request, as_json, min_success, max_drop)


@app.command()
def check(
    config: Annotated[str, typer.Argument(help="A YAML file, or a shipped experiment.")],
    overrides: Overrides = None,
    groups: Annotated[int, typer.Option(min=1, max=4096, help="How many to play.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Play a few groups, save nothing, and say whether the run can learn. Exits 1 if it cannot."""
    from .checking import run_check
    from .terminal import reporting_errors

    with reporting_errors():
        run_check(config, overrides or [], groups, as_json)


@app.command()
def report(
    runs: Annotated[
        list[Path] | None, typer.Argument(help="One run, or several to compare. By default, the newest.")
    ] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="By default, report.html in the first run.")] = None,
) -> None:
    """Write one HTML page with a run's curves and transcripts."""
    from rlrollout.report.page import write_report

    from .terminal import reporting_errors

    with reporting_errors():
        print(write_report(runs or [], out))


@app.command("serve-env")
def serve_env(
    config: Annotated[str, typer.Argument(help="A YAML file, or a shipped experiment.")],
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    host: Annotated[str, typer.Option(help="Beyond loopback, set a secret in RLROLLOUT_ENV_TOKEN.")] = "127.0.0.1",
) -> None:
    """Serve a config's environment to OpenEnv clients, as a pool of WebSocket sessions."""
    from .serving import run_server
    from .terminal import reporting_errors

    with reporting_errors():
        run_server(config, overrides or [], host, port)


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the project.")],
    template: Annotated[
        Template, typer.Option(help="Tasks and a reward function, or an environment class.")
    ] = Template.DATASET,
) -> None:
    """Write a small project that trains as it is."""
    from .scaffold import write_project
    from .terminal import reporting_errors

    with reporting_errors():
        write_project(folder, template.value)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run or a checkpoint.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    dtype: Annotated[Precision, typer.Option(help="bfloat16 halves the size.")] = Precision.FLOAT32,
    best: Best = False,
) -> None:
    """Write a folder that transformers loads as it is, with any adapter merged."""
    from rlrollout.orchestrator.export import export

    from .terminal import reporting_errors

    with reporting_errors():
        print(export(run, out, dtype=dtype.value, best=best))
