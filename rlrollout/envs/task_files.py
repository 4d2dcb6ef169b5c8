"""Reads a task file into rows, each with the place where it stands."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Self, TextIO

from rlrollout.errors import InputError, nearest, require_file, suggest

Rows = Iterator[tuple[str, Any]]

MAX_ROW_CHARACTERS = 1 << 24
_USUAL_PROMPT_NAMES = ("question", "problem", "messages", "instruction", "input", "query")
_TITLE_LINES = 20  # how far down a table's header may stand
_NAME = re.compile(r"(?:[^\W\d]\w*)?")


class TypedNumber(float):
    """A JSON number that prints as it was typed, so that an answer of 1.10 does not become 1.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __str__(self) -> str:
        return self.text


def read_rows(key: str, path: Path, *, needs_prompt: bool = True, prompt: str = "prompt") -> Rows:
    """`prompt` is what the file calls that column."""
    require_file(key, path)
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(
            f"{key}: cannot tell the format of '{path.name}' from its ending. {suggest(path.suffix, _READERS)}"
        )
    try:
        yield from _table_rows(path, needs_prompt, prompt) if reader is _table_rows else reader(path)
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8 text. Save it as UTF-8 ('CSV UTF-8' in Excel).") from None
    except OSError as error:
        raise InputError(f"{key}: cannot read '{path}': {error}") from None


def prompt_hint(wanted: str, names: Collection[str]) -> str | None:
    usual = next((name for name in names if name.lower() in _USUAL_PROMPT_NAMES), None)
    match = nearest(wanted, names) or usual
    return match and f"Is '{match}' meant to be it? Then set env.columns.prompt={match}."


def _open(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", newline="")


_decode_json = json.JSONDecoder(parse_float=TypedNumber).decode


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return _decode_json(text)
    except json.JSONDecodeError as error:
        place = f"{path.name} line {first_line + error.lineno - 1}"
        raise InputError(f"{place}: not valid JSON at column {error.colno}: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path.name} line {first_line}: a value is too large or nested too deeply.") from None


def _jsonl_rows(path: Path) -> Rows:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), 1):
            if len(line) == MAX_ROW_CHARACTERS:
                raise InputError(f"{path.name} line {number}: a row may hold {MAX_ROW_CHARACTERS:,} characters.")
            if line.strip():
                yield f"{path.name} line {number}", _parse_json(line.rstrip(), path, number)


def _json_rows(path: Path) -> Rows:
    with _open(path) as file:
        rows = _parse_json(file.read(), path, 1)
    if not isinstance(rows, list):
        raise InputError(f'{path.name}: expected a list of tasks, such as [{{"prompt": "...", "answer": "..."}}].')
    return ((f"{path.name} item {number}", row) for number, row in enumerate(rows, 1))


def _parquet_rows(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches() for row in batch.to_pylist())
        yield from ((f"{path.name} row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path.name} is not a readable Parquet file: {error}") from None


def _table_rows(path: Path, needs_prompt: bool = True, prompt: str = "prompt") -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with _open(path) as file:
        line, delimiter, header = _find_header(file, path, needs_prompt, prompt)
        reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
        start = line + 1
        try:
            for cells in reader:
                place, start = f"{path.name} line {start}", line + reader.line_num + 1
                if any(cell.strip() for cell in cells):
                    yield place, _label_cells(place, header, cells, delimiter)
        except csv.Error as error:
            raise InputError(
                f"{path.name} line {start}: a quote is misplaced or never closed ({error}). "
                "Put the whole cell in double quotes, and double each quote inside it."
            ) from None


def _find_header(file: TextIO, path: Path, needs_prompt: bool, prompt: str) -> tuple[int, str, list[str]]:
    """The header is the first line with a `prompt` cell, and the delimiter is the one that gives it that cell.

    Where tasks need no prompt, it may also be the first of the widest lines that hold only names.
    """
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    readings = [
        (number, d, [cell.strip() for cell in next(csv.reader([line], delimiter=d, skipinitialspace=True))])
        for number, line in enumerate(islice(file, _TITLE_LINES), 1)
        for d in delimiters
    ]
    found = next((reading for reading in readings if prompt.lower() in map(str.lower, reading[2])), None)
    names = [reading for reading in readings if any(reading[2]) and all(map(_NAME.fullmatch, reading[2]))]
    if found is None and not needs_prompt:
        found = max(names, key=lambda reading: sum(map(bool, reading[2])), default=None)
    if found is None:
        seen = [cell for _, _, cells in sorted(readings, key=lambda each: (each[0], -len(each[2]))) for cell in cells]
        hint = prompt_hint(prompt, seen) or f"The file starts with {seen[:4]}."
        missing = f"no column is called '{prompt}'" if needs_prompt else "there is no header of one-word column names"
        raise InputError(f"{path.name} line 1: {missing}. {hint}")
    number, _, header = found
    if repeated := [name for name, count in Counter(map(str.lower, header)).items() if name and count > 1]:
        raise InputError(f"{path.name} line {number}: two columns are called '{repeated[0]}'.")
    file.seek(0)
    for _ in range(number):
        file.readline()
    return found


def _label_cells(place: str, header: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    named = max(index for index, name in enumerate(header, 1) if name)
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise InputError(
            f"{place}: {len(cells)} cells, but the header has {named}. "
            f"A cell that holds {delimiter!r} or a line break needs double quotes around it."
        )
    return {name: cell.replace("\r\n", "\n") for name, cell in zip(header, cells, strict=False) if name}


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _jsonl_rows,
    ".ndjson": _jsonl_rows,
    ".json": _json_rows,
    ".csv": _table_rows,
    ".tsv": _table_rows,
    ".parquet": _parquet_rows,
}
