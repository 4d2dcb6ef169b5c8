"""What a CLI worker does for any slot: wipe and set up an emulator, run the agent's command, and check the state."""

import gc
import json
from typing import TYPE_CHECKING, Any

from rlrollout.envs.aws.containment import confine
from rlrollout.envs.aws.policy import OPERATIONS, WITHHELD_FLAGS, Refusal, check_operation, split_command
from rlrollout.envs.aws.records import Call, Check, Emulator, Outcome
from rlrollout.envs.aws.transport import Transport
from rlrollout.errors import EpisodeError

if TYPE_CHECKING:
    from rlrollout.envs.aws.driver import Cli

_READING = ("Describe", "Get", "Head", "List", "Query", "Scan")

_transport = Transport()
_cli: "Cli"


def start() -> None:
    global _cli
    from rlrollout.envs.aws.driver import Cli

    _cli = Cli(_transport)
    _cli.plan(("sts", "get-caller-identity"))  # reads the empty config files, which it soon may not
    gc.freeze()
    confine(_transport.address)


def prepare(emulator: Emulator, setup: list[str], checks: list[Check]) -> list[bool]:
    _transport.emulator, _transport.fault = emulator, None
    if (status := _transport.exchange("POST", "/_ministack/reset")[0]) != 200:
        raise EpisodeError(f"The emulator answered HTTP {status} to a wipe")
    for command in setup:
        if error := _ask(command)[1]:
            raise EpisodeError(f"The set-up command `{command}` failed: {error}")
    return list(map(_passes, checks))


def health(emulator: Emulator) -> int:
    _transport.emulator = emulator
    return _transport.exchange("GET", "/_ministack/health")[0]


def act(emulator: Emulator, command: str, checks: list[Check]) -> Outcome:
    _transport.emulator, _transport.fault = emulator, None
    try:
        words = split_command(command)
        if "help" in (*words[:3], *words[-1:]) and len(words) <= 3:
            return Outcome(True, _help([word for word in words if word != "help"]))
        ok, output, calls = _cli.run(words)
    except Refusal as refusal:
        return Outcome(False, f"Refused: {refusal}")
    if _transport.fault:
        raise _transport.fault
    changes = [call for call in calls if not call.operation.startswith(_READING)]
    return Outcome(ok, output, changes, list(map(_passes, checks)) if changes else None)


def interfere(emulator: Emulator, call: Call, checks: list[Check]) -> list[bool]:
    _transport.emulator = emulator
    _request(call)
    return list(map(_passes, checks))


def parse(command: str) -> Call:
    try:
        return _cli.plan(tuple(split_command(command)))
    except (EpisodeError, Refusal) as error:
        raise EpisodeError(f"The task's command `{command}` is not valid: {error}") from None


def _help(words: list[str]) -> str:
    if not words:
        return f"Services: {', '.join(OPERATIONS)}. For a hint, at a cost: aws help --task-hint"
    if words[0] in OPERATIONS and len(words) == 1:
        return f"Operations: {', '.join(OPERATIONS[words[0]])}"
    return f"Flags: {' '.join(flag for flag in _cli.flags(*check_operation(words)) if flag not in WITHHELD_FLAGS)}"


def _ask(command: str) -> tuple[Any, Exception | None]:
    return _request(parse(command))


def _request(call: Call) -> tuple[Any, Exception | None]:
    """The response, or the error with which the service turned the request down."""
    from botocore.exceptions import ClientError

    try:
        return _cli.request(call), None
    except ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500:
            raise EpisodeError(f"The emulator failed: {error}") from None
        return None, error


def _passes(check: Check) -> bool:
    import jmespath

    response, error = _ask(check.command)
    try:
        found = jmespath.search(check.query, response) if check.query and not error else response
    except jmespath.exceptions.JMESPathTypeError:  # a function was given a key that is not there yet
        found = None
    if check.equals is not None:
        return (_as_text(found) == _as_text(check.equals)) != check.missing
    return (found in (None, False, "", [], {})) == check.missing


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
