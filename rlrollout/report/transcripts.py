"""Chooses the episodes that a report shows, within a budget of bytes."""

import html
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rlrollout.store.files import read_lines
from rlrollout.store.run_folder import RunFolder
from rlrollout.types import Json

_LONGEST_TEXT, _MOST_TURNS = 1500, 24
_FILES_READ = 200
_MARKUP_BYTES = 260  # around an episode, and around a turn
_MOST_EPISODES = 1500


@dataclass
class Transcript:
    step: int | None
    task: str
    reward: float | None
    outcome: str
    turns: list[tuple[str, str]]
    note: str

    @classmethod
    def of(cls, record: Json, step: int | None) -> "Transcript":
        turns = [(_cut(turn["prompt"]), _cut(turn["text"])) for turn in record["turns"][:_MOST_TURNS]]
        failed, left_out = record["reward"] is None, len(record["turns"]) - len(turns)
        notes = [
            f"{left_out} more turns" if left_out else None,
            record["reason"] if failed else None,
            f"cut short by {record['limit']}" if record.get("limit") else None,
            f"{record['steps']} steps" if "steps" in record else None,
        ]
        outcome = "failed" if failed else "success" if record["success"] else "miss"
        return cls(
            step, _cut(record["task_id"]), record["reward"], outcome, turns, _cut("; ".join(filter(None, notes)))
        )

    @property
    def size(self) -> int:
        text = "".join([self.task, self.note, *(prompt + reply for prompt, reply in self.turns)])
        return len(html.escape(text).encode(errors="backslashreplace")) + _MARKUP_BYTES * (1 + len(self.turns))


def _cut(text: str | None) -> str:
    text = text or ""
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]} [{len(text) - _LONGEST_TEXT:,} more]"


def _spread[Item](items: list[Item], count: int) -> list[Item]:
    """The first, the last, and evenly between."""
    if len(items) <= count:
        return items
    return [items[round(number * (len(items) - 1) / max(1, count - 1))] for number in range(count)]


def _within[Item: tuple[Transcript, ...]](rows: list[Item], budget: int) -> list[Item]:
    count = min(len(rows), _MOST_EPISODES)
    while (size := sum(each.size for row in _spread(rows, count) for each in row)) > budget:
        count = min(count - 1, count * budget // size)
    return _spread(rows, count)


def _training(files: Iterable[Path]) -> Iterator[Transcript]:
    return (Transcript.of(record, record["step"]) for file in files for record in read_lines(file))


def transcripts(run: RunFolder, budget: int) -> tuple[list[tuple[Transcript, Transcript]], list[Transcript]]:
    """Before and after for each task, and a sample of the training episodes.

    The pairs are of the first and the last eval. A run that saved none pairs the training tasks that it met twice.
    """
    training, steps = list(_training(_spread(run.episode_files(), _FILES_READ))), run.eval_steps()
    ends = [(step, group.episodes[0]) for step in _spread(steps, 2) for group in run.eval_groups(step)]
    met = [Transcript.of(episode.to_json(), step) for step, episode in ends] if steps[1:] else training
    first, last = {each.task: each for each in reversed(met)}, {each.task: each for each in met}
    pairs = _within([(first[task], last[task]) for task in last if first[task].step != last[task].step], budget // 2)
    return pairs, [each for (each,) in _within([(each,) for each in training], budget // 2)]
