"""A proxy run's records. They are only ever appended to, and only their owner may read them."""

import mmap
import os
from collections.abc import Callable
from pathlib import Path

from rlrollout.errors import RunError
from rlrollout.store.files import read_lines, to_line
from rlrollout.store.run_folder import RunFolder
from rlrollout.types import Json


class ConversationLog:
    def __init__(self, folder: RunFolder) -> None:
        self.on_failure: Callable[[RunError], None] = lambda error: None
        self._folder = folder
        self._conversations, self._scores = folder.path / "conversations.jsonl", folder.path / "scores.jsonl"
        folder.path.chmod(0o700)
        for path in (self._conversations, self._scores):
            _drop_torn_line(path)

    def take_unfinished(self) -> list[Json]:
        records = read_lines(self._folder.unfinished_episodes)
        self._folder.unfinished_episodes.unlink(missing_ok=True)
        return records

    def add_conversation(self, record: Json) -> None:
        self._append(self._conversations, record)

    def add_score(self, record: Json) -> None:
        self._append(self._scores, record)

    def add_episode(self, record: Json) -> None:
        self._append(self._folder.unfinished_episodes, record)

    def close_step(self, step: int) -> None:
        self._folder.unfinished_episodes.replace(self._folder.episodes_of(step))

    def _append(self, path: Path, record: Json) -> None:
        """A full disk ends the run in good order, and fails no client."""
        try:
            with open(path, "a", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(to_line(record))
        except OSError as error:
            self.on_failure(RunError(f"Cannot write '{path}': {error.strerror}."))


def _drop_torn_line(path: Path) -> None:
    if path.exists() and path.stat().st_size:
        with path.open("r+b") as file:
            with mmap.mmap(file.fileno(), 0) as content:
                end = content.rfind(b"\n") + 1
            file.truncate(end)
