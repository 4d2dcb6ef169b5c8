"""Imports what a config names as `file.py:name`."""

import asyncio
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import uvloop

from rlrollout.config.paths import require_file
from rlrollout.errors import InputError, describe, suggest


def import_target(key: str, target: str) -> Any:
    file, _, name = target.rpartition(":")
    if not file:
        raise InputError(f"{key}: write '{target}' as file.py:Name.")
    module = _import_file(key, Path(file))
    if not callable(getattr(module, name, None)):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{key}: {Path(file).name} has no function or class '{name}'. {suggest(name, own)}")
    return getattr(module, name)


def describe_in(error: BaseException, file: str) -> str:
    """The error, with the line of the user's file that it came through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return describe(error) + (f" ({Path(file).name} line {lines[-1]})" if lines else "")


def accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}


def required(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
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
