"""A run's checkpoints. One is written under another name and then renamed, so any `step-N` folder is complete."""

import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlrollout.store.files import flush_to_disk, read_json, to_line, write_atomically
from rlrollout.types import Json

_STATE = "state.json"
_PIN = "pinned"
_NAME = re.compile(r"step-(\d{6,})")


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    path: Path

    @classmethod
    def at(cls, path: Path) -> "Checkpoint | None":
        match = _NAME.fullmatch(path.name)
        return cls(int(match[1]), path) if match and (path / _STATE).is_file() else None

    def state(self) -> Json:
        return read_json(self.path / _STATE)

    @property
    def pinned(self) -> bool:
        return (self.path / _PIN).exists()

    def pin(self) -> None:
        """Keeps its own run from pruning it."""
        with suppress(OSError):  # someone else's folder, or one that is read-only
            (self.path / _PIN).touch()


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def all(self) -> list[Checkpoint]:
        return sorted(filter(None, map(Checkpoint.at, self._folder.glob("step-*"))))

    def of(self, step: int) -> Checkpoint | None:
        return Checkpoint.at(self._folder / f"step-{step:06d}")

    def last(self) -> Checkpoint | None:
        return max(self.all(), default=None)

    def save(
        self,
        step: int,
        state: Json,
        write_tensors: Callable[[Path], None],
        keep: int,
        spared: Collection[int | None] = (),
    ) -> Path:
        final = self._folder / f"step-{step:06d}"
        if Checkpoint.at(final):  # a step's weights never change, but the groups in flight do
            write_atomically(final / _STATE, to_line(state))
            return final
        partial = self._folder / f".{final.name}.partial"
        for leftover in (final, *self._folder.glob(".*.partial")):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            write_tensors(partial)
            (partial / _STATE).write_text(to_line(state), encoding="utf-8")
            for path in (*partial.rglob("*"), partial):
                flush_to_disk(path)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        partial.rename(final)
        flush_to_disk(self._folder)
        for old in self.all()[:-keep]:
            if not old.pinned and old.step not in spared:
                shutil.rmtree(old.path.rename(old.path.with_name(f".{old.path.name}.partial")))
        return final
