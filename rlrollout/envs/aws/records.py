"""What passes between a slot and the CLI workers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlrollout.types import Json


class Emulator(NamedTuple):
    pid: int
    port: int


class Call(NamedTuple):
    """One API request, as botocore names it."""

    service: str
    operation: str
    parameters: Json


class Check(NamedTuple):
    command: str
    query: str | None = None
    equals: Any = None
    missing: bool = False


@dataclass
class Outcome:
    ok: bool
    output: str
    calls: list[Call] = field(default_factory=list)  # those that succeeded and may have changed something
    passing: list[bool] | None = None  # each check's result, if the state may have changed
