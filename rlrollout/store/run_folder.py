"""The files of one run."""

import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from rlrollout.errors import InputError
from rlrollout.store.checkpoints import Checkpoints
from rlrollout.store.files import (
    append_line,
    flush_to_disk,
    read_json,
    read_lines,
    to_line,
    write_atomically,
    write_lines,
)
from rlrollout.types import Group, Json, Task

FORMAT_VERSION = 1

_MANIFEST = "run.json"
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._metrics, self._evals, self._summary = path / "metrics.jsonl", path / "evals.jsonl", path / "summary.json"
        self._episodes, self._eval_episodes = path / "episodes", path / "eval-episodes"
        self.unfinished_episodes = self._episodes / "unfinished-step.jsonl"
        self._prompt_keys = path / "training-prompts.txt"
        self._lock = FileLock(path / _LOCK, timeout=0, thread_local=False)

    def exists(self) -> bool:
        return (self.path / _MANIFEST).is_file()

    def is_vacant(self) -> bool:
        ours = (_LOCK, f".{_MANIFEST}.partial")
        return not self.path.exists() or (
            self.path.is_dir() and all(entry.name in ours for entry in self.path.iterdir())
        )

    def manifest(self) -> Json:
        manifest = read_json(self.path / _MANIFEST)
        if manifest.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"'{self.path}' has run format {manifest.get('format_version')}, and this release reads "
                f"format {FORMAT_VERSION}. Upgrade rlrollout."
            )
        return manifest

    def claim(self) -> None:
        """Makes this process the folder's only writer, until `release` or its end."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another process is writing the run in '{self.path}'.") from None
        except OSError as error:
            raise InputError(f"run.dir: cannot write to '{self.path}': {error.strerror}.") from None

    def release(self) -> None:
        self._lock.release(force=True)

    def begin(self, details: Json, config_yaml: str, prompt_keys: Iterable[str], step: int | None) -> None:
        """Readies the folder for the steps after the checkpoint at `step`, or for a first step if there is none."""
        manifest = {"format_version": FORMAT_VERSION, "started": time.time(), **details}
        write_atomically(self.path / _MANIFEST, to_line(manifest))
        write_atomically(self.config_file, config_yaml)
        write_atomically(self._prompt_keys, "".join(f"{key}\n" for key in prompt_keys))
        self._episodes.mkdir(exist_ok=True)
        self._eval_episodes.mkdir(exist_ok=True)
        kept = -1 if step is None else step
        for log in (self._metrics, self._evals):
            write_lines(log, (record for record in read_lines(log) if record["step"] <= kept))
        for file in self._episodes_after(kept):
            file.unlink()

    def rewind(self, step: int) -> Path:
        """Moves what is later than `step` to a folder of its own, and returns that."""
        aside = Path(tempfile.mkdtemp(prefix=f"rewound-{time.strftime('%Y%m%d-%H%M%S')}-", dir=self.path))
        for log in filter(Path.exists, (self._metrics, self._evals)):
            shutil.copy(log, aside)
        checkpoints = [each.path for each in reversed(self.checkpoints.all()) if each.step > step]
        for path in filter(Path.exists, [*checkpoints, *self._episodes_after(step), self.unfinished_episodes]):
            path.rename(aside / (f"eval-{path.name}" if path.parent == self._eval_episodes else path.name))
        return aside

    def episodes_of(self, step: int) -> Path:
        return self._episodes / f"step-{step:06d}.jsonl"

    def log_step(self, metrics: Json, groups: list[Group]) -> None:
        if groups:
            write_lines(self.episodes_of(metrics["step"]), _episode_records(groups, metrics["step"]))
        append_line(self._metrics, metrics)

    def log_leftovers(self, groups: list[Group]) -> None:
        if groups:
            write_lines(self.unfinished_episodes, _episode_records(groups, None))

    def log_eval(self, result: Json, groups: list[Group]) -> None:
        records = (group.to_json() | {"task": group.task.to_json()} for group in groups)
        write_lines(self._eval_episodes / self.episodes_of(result["step"]).name, records)
        append_line(self._evals, result)

    def evals(self) -> list[Json]:
        return read_lines(self._evals)

    def eval_steps(self) -> list[int]:
        """Of the evals whose episodes were saved."""
        return sorted(map(_step_of, self._eval_episodes.glob("step-*.jsonl")))

    def eval_groups(self, step: int) -> list[Group]:
        records = read_lines(self._eval_episodes / self.episodes_of(step).name)
        return [Group.from_json(record | {"task": 0}, [Task(**record["task"])]) for record in records]

    def best_step(self, *candidates: int) -> int | None:
        """By held-out success and then reward, of the checkpoints and the `candidates`. The later wins a tie."""
        steps = {*candidates, *(each.step for each in self.checkpoints.all())}
        scores = [(e["success_rate"], e["reward_mean_all"], e["step"]) for e in self.evals() if e["step"] in steps]
        return int(max(scores)[-1]) if scores else None

    def metrics(self) -> list[Json]:
        return read_lines(self._metrics)

    def episode_files(self) -> list[Path]:
        return sorted(self._episodes.glob("step-*.jsonl"), key=_step_of)

    def summary(self) -> Json:
        return read_json(self._summary) if self._summary.exists() else {"status": "starting"}

    def is_private(self) -> bool:
        return not self.path.stat().st_mode & 0o044

    def flush_logs(self) -> None:
        """So that after a power cut they reach as far as the checkpoint that follows."""
        for log in filter(Path.exists, (self._metrics, self._evals, self._episodes)):
            flush_to_disk(log)

    def write_summary(self, summary: Json) -> None:
        write_atomically(self._summary, to_line(summary))

    def add_prompt_keys(self, keys: Iterable[str]) -> None:
        with self._prompt_keys.open("a", encoding="utf-8") as file:
            file.writelines(f"{key}\n" for key in keys)

    def prompt_keys(self) -> set[str]:
        """A hash of each prompt that the run could train on."""
        return set(self._prompt_keys.read_text(encoding="utf-8").split())

    def _episodes_after(self, step: int) -> list[Path]:
        files = (file for folder in (self._episodes, self._eval_episodes) for file in folder.glob("step-*.jsonl"))
        return [file for file in files if _step_of(file) > step]


def _step_of(file: Path) -> int:
    return int(file.stem.removeprefix("step-"))


def _episode_records(groups: list[Group], step: int | None) -> list[Json]:
    return [{"step": step, **episode.to_json()} for group in groups for episode in group.episodes]
