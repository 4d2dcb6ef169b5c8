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


def write_atomically(path: Path, text: str, *, private: bool = False) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.touch(0o600 if private else 0o666)
        partial.write_text(text, encoding="utf-8")
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_lines(path: Path, records: Iterable[Json]) -> None:
    write_atomically(path, "".join(map(to_line, records)))


def append_line(path: Path, record: Json) -> None:
    """On a full disk, what was written of the line is taken back."""
    with path.open("ab", buffering=0) as file:
        line, end = to_line(record).encode(), file.tell()
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            file.truncate(end)
            raise


def read_json(path: Path) -> Json:
    return _parse(path.read_text(encoding="utf-8"), path)


def read_lines(path: Path) -> list[Json]:
    """A last line without its line break is torn or still being written, and is left out."""
    try:
        lines = path.read_text(encoding="utf-8").split("\n")[:-1]
    except FileNotFoundError:
        return []
    return [_parse(line, path) for line in lines if line.strip()]


def _parse(text: str, path: Path) -> Json:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise InputError(f"'{path}' is damaged: {error}") from None
