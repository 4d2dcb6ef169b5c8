"""Errors that a user can act on. Anything else that is raised is a bug."""

import difflib
import importlib.util
from collections.abc import Iterable
from pathlib import Path


class RlrolloutError(Exception):
    exit_code = 1


class InputError(RlrolloutError):
    """A mistake in a command, a config or a file."""

    exit_code = 2


class RunError(RlrolloutError):
    """The input was valid, but the work could not go on."""


class EpisodeTooLong(RunError):
    """The learner has no memory for it."""


class WorkerLost(RunError):
    """A process that Ray placed has died or stalled."""


class EpisodeError(RlrolloutError):
    """The environment broke. That costs one episode, which is counted as failed and never scored."""


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(f"This needs the extra '{extra}'. In the project's folder, run: pip install '.[{extra}]'")


def nearest(name: str, choices: Iterable[str]) -> str | None:
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else lists the valid ones."""
    names = sorted(choices)
    if match := nearest(name, names):
        return f"Did you mean '{match}'?"
    return f"Choose from: {', '.join(names[:30])}." if names else ""


def describe(error: BaseException) -> str:
    if isinstance(error, RlrolloutError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def not_found(what: str, path: Path) -> InputError:
    """An error for a path that is not there, with the nearest name at the first part that is wrong."""
    wrong = next((part for part in (path, *path.parents) if part.parent.is_dir()), path)
    match = nearest(wrong.name, (entry.name for entry in wrong.parent.iterdir()))
    hint = f" Did you mean '{wrong.with_name(match) / path.relative_to(wrong)}'?" if match else ""
    return InputError(f"{what}: '{path}' does not exist.{hint}")


def require_file(what: str, path: Path) -> None:
    if not path.exists():
        raise not_found(what, path)
    if path.is_dir():
        raise InputError(f"{what}: '{path}' is a folder, not a file.")
