"""Settles which folder, weights and checkpoint a run uses, before anything heavy is loaded."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrollout.config.loading import ConfigSource, find_config, load_config
from rlrollout.config.paths import MODEL_KEYS, map_paths
from rlrollout.config.schema import Config
from rlrollout.errors import InputError
from rlrollout.store.checkpoints import Checkpoint
from rlrollout.store.discovery import find_checkpoint, new_run_path, newest_run_of
from rlrollout.store.run_folder import RunFolder
from rlrollout.types import Json

logger = logging.getLogger(__name__)

_FIXED_KEYS = ("model.name", "model.lora", "run.seed", "env.kind", "control.hidden", "control.policies")


@dataclass
class ResumePoint:
    checkpoint: Checkpoint
    state: Json
    same_rollouts: bool  # groups from before were sampled and scored as they would be now


@dataclass
class Plan:
    config: Config
    name: str
    source: str | None
    folder: RunFolder
    resume: bool
    named_by_user: bool
    rewind_to: int | None = None  # an earlier checkpoint's step, to resume from in place of the last

    def check_folder(self) -> None:
        folder = self.folder
        if folder.exists():
            folder.manifest()
            if not self.resume:
                raise InputError(
                    f"'{folder.path}' holds a run already. Go on with --resume, or choose another run.dir."
                )
        elif not folder.is_vacant():
            raise InputError(f"run.dir: '{folder.path}' exists, and is neither a run nor an empty folder.")

    def claim_folder(self) -> None:
        while not self.named_by_user and not self._create_new_folder():
            self.folder = RunFolder(new_run_path(self.name))
            self.config = self.config.replace("run", dir=str(self.folder.path))
        self.folder.claim()
        self.check_folder()

    def _create_new_folder(self) -> bool:
        try:
            self.folder.path.mkdir(parents=True)
        except FileExistsError:  # another run began in the same second
            return False
        except OSError as error:
            raise InputError(f"run.dir: cannot write to '{self.folder.path}': {error.strerror}.") from None
        return True

    def _checkpoint(self) -> Checkpoint | None:
        if (step := self.rewind_to) is None:
            return self.folder.checkpoints.last()
        checkpoints = self.folder.checkpoints.all()
        steps = sorted({0, *(each.step for each in checkpoints)}) if self.folder.exists() else []
        if step not in steps:
            choices = f"It can return to step {', '.join(map(str, steps))}." if steps else "There is no such run yet."
            raise InputError(f"--resume-from: '{self.folder.path}' has no checkpoint of step {step}. {choices}")
        if needed := next((each for each in checkpoints if each.step > step and each.pinned), None):
            raise InputError(
                f"--resume-from: another run starts from '{needed.path}', so it cannot be moved. "
                "Start a new run instead, with model.name set to the earlier checkpoint."
            )
        return next((each for each in checkpoints if each.step == step), None)

    def resume_point(self, fingerprint: str) -> ResumePoint | None:
        checkpoint = self._checkpoint() if self.resume else None
        if checkpoint is None:
            return None
        state = checkpoint.state()
        before, after = _flatten(Config(**state["config"]).model_dump()), _flatten(self.config.model_dump())
        if after["learner.lr"] is None:
            self.config = self.config.replace("learner", lr=before["learner.lr"])
            after["learner.lr"] = before["learner.lr"]
        changes = {
            key: f"{key} was {before.get(key)!r} and is now {value!r}"
            for key, value in after.items()
            if before.get(key) != value
        }
        on_tinker = "tinker" in (before["backend.kind"], after["backend.kind"])
        for key in changes.keys() & {*_FIXED_KEYS, *(("backend.kind", "backend.model") if on_tinker else ())}:
            raise InputError(f"Cannot resume '{self.folder.path}': {changes[key]}. Change it back, or start a new run.")
        if state["tasks"] != fingerprint:
            raise InputError(
                f"Cannot resume '{self.folder.path}': the training tasks have changed "
                "(env.name, env.path, env.columns, env.eval_path, env.system, env.holdout or eval.tasks=0). "
                "Change them back, or start a new run with model.name set to this one."
            )
        changes.pop("run.dir", None)
        for change in changes.values():
            logger.warning(f"Since the checkpoint, {change}.")
        return ResumePoint(
            checkpoint, state, not any(key.startswith(("rollout.", "env.", "model.")) for key in changes)
        )


def make_plan(source: ConfigSource, overrides: Sequence[str], resume: bool, rewind_to: int | None = None) -> Plan:
    resume = resume or rewind_to is not None
    config = load_config(source, overrides)
    file = None if isinstance(source, Mapping) else find_config(source)
    name, origin = (file.stem, str(file)) if file else ("run", None)
    folder: RunFolder | None
    if file and _is_a_runs_config(file) and config.run.dir == load_config(file).run.dir:
        folder = RunFolder(file.parent)  # wherever it has been moved or copied to
    elif config.run.dir:
        folder = RunFolder(Path(config.run.dir))
    else:
        folder = newest_run_of(name, origin) if resume else None
    named = folder is not None
    folder = folder or RunFolder(new_run_path(name))
    config = config.replace("run", dir=str(folder.path))
    config = with_checkpoints(config, folder.checkpoints.last())
    plan = Plan(config, name, origin, folder, resume, named, rewind_to)
    plan.check_folder()
    return plan


def with_checkpoints(config: Config, resumed: Checkpoint | None = None) -> Config:
    """Where a model is a run, names its checkpoint: the last, or the one that a resumed run began from."""
    earlier = _flatten(resumed.state()["config"]) if resumed else {}

    def checkpoint_of(key: str, name: str) -> str:
        if key not in MODEL_KEYS or not Path(name).is_absolute():
            return name
        if Path(earlier.get(key) or "").parent.parent == Path(name):
            return str(earlier[key])
        found = find_checkpoint(Path(name))
        return str(found[1].path) if found else name

    return map_paths(config, checkpoint_of)


def _is_a_runs_config(file: Path) -> bool:
    run = RunFolder(file.parent)
    return file == run.config_file and run.exists()


def _flatten(values: Json) -> dict[str, Any]:
    return {f"{section}.{key}": value for section, keys in values.items() for key, value in keys.items()}
