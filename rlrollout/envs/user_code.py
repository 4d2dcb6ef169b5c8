"""Imports what a config names as `file.py:name`."""

import asyncio
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import uvloop

from rlrollout.errors import InputError, describe, require_file, suggest


def import_target(key: str, target: str) -> Any:
    file, _, name = target.rpartition(":")
    if not file:
        raise InputError(f"{key}: write '{target}' as file.py:Name.")
    module = _import_file(key, Path(file))
    if not callable(getattr(module, name, None)):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{key}: {Path(file).name} has no function or class '{name}'. {suggest(name, own)}")
    return getattr(module, name)


def forget_imports() -> None:
    """For a process that outlives a run, so that the next run sees a file's edits."""
    _import_file.cache_clear()


def describe_in(error: BaseException, file: str) -> str:
    """The error, with the line of the user's file that it came through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return describe(error) + (f" ({Path(file).name} line {lines[-1]})" if lines else "")


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except NameError:  # an annotation names something that is imported only for type checkers
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING).parameters


def accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    known = parameters(function)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in known}


def required(function: Callable[..., Any]) -> list[str]:
    named = (each for each in parameters(function).values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each.name for each in named if each.default is each.empty]


def settled(result: Any) -> Any:
    """What a function returned, awaited if it was async."""
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process, since a user's HTTP client stays tied to its first loop."""
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


@cache
def _import_file(key: str, file: Path) -> ModuleType:
    require_file(key, file)
    # A name of its own, so that a file called `math.py` or `reward.py` replaces no other module.
    spec = importlib.util.spec_from_file_location(f"rlrollout_user_{len(sys.modules)}_{file.stem}", file)
    if spec is None or spec.loader is None:
        raise InputError(f"{key}: '{file}' is not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {file.name} failed. {describe_in(error, str(file))}") from None
    return module
