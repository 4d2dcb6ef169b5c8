"""Names new runs, and finds runs and checkpoints from what a user types."""

import time
from itertools import count
from pathlib import Path

from rlrollout.errors import InputError
from rlrollout.store.checkpoints import Checkpoint
from rlrollout.store.run_folder import RunFolder

RUNS = Path("runs")


def new_run_path(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (RUNS.absolute() / (stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def runs_newest_first() -> list[RunFolder]:
    folders = (RunFolder(path) for pattern in ("*", "*/*") for path in RUNS.absolute().glob(pattern))
    return sorted(filter(RunFolder.exists, folders), key=lambda run: -run.manifest()["started"])


def newest_run() -> RunFolder:
    if not (runs := runs_newest_first()):
        raise InputError(f"There is no run under '{RUNS.absolute()}'. Name a run, a checkpoint or a config.")
    return runs[0]


def newest_run_of(name: str, source: str | None) -> RunFolder | None:
    """A run whose config file has gone, as when a project is moved, goes by its name alone."""
    for run in runs_newest_first():
        manifest = run.manifest()
        moved = manifest["source"] is not None and not Path(manifest["source"]).exists()
        if manifest["name"] == name and (manifest["source"] == source or moved):
            return run
    return None


def find_checkpoint(path: Path, *, best: bool = False) -> tuple[RunFolder, Checkpoint] | None:
    """A run means its last checkpoint, or its `best`. None if `path` is neither a run nor a checkpoint in one."""
    checkpoint = Checkpoint.at(path)
    run = RunFolder(path.parent.parent if checkpoint else path)
    if not run.exists():
        return None
    run.manifest()
    if best:
        if checkpoint or (step := run.best_step()) is None:
            raise InputError(f"--best needs a run with an evaluated checkpoint, and '{path}' is none.")
        checkpoint = run.checkpoints.of(step)
    checkpoint = checkpoint or run.checkpoints.last()
    if checkpoint is None:
        raise InputError(f"The run in '{path}' has no checkpoint yet.")
    return run, checkpoint
