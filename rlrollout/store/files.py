"""Writes that a crash cannot leave half done, and reads that put up with a live writer."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from rlrollout.errors import InputError
from rlrollout.types import Json


def to_line(record: Json) -> str:
    return json.dumps(record, default=str) + "\n"


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush_to_disk(partial)
    partial.replace(path)


def write_lines(path: Path, records: Iterable[Json]) -> None:
    write_atomically(path, "".join(map(to_line, records)))


def append_line(path: Path, record: Json) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(to_line(record))


def read_json(path: Path) -> Json:
    return _parse(path.read_text(encoding="utf-8"), path)


def read_lines(path: Path) -> list[Json]:
    """A last line without its line break is torn or still being written, and is left out."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [_parse(line, path) for line in lines if line.strip()]


def _parse(text: str, path: Path) -> Json:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise InputError(f"'{path}' is damaged: {error}") from None
