"""Imports what a config names as `file.py:name`."""

import importlib.util
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rlrollout.config.paths import require_file
from rlrollout.errors import InputError, describe, suggest


def import_target(key: str, target: str) -> Any:
    file, _, name = target.rpartition(":")
    module = _import_file(key, Path(file))
    if not callable(getattr(module, name, None)):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{key}: {Path(file).name} has no function or class '{name}'. {suggest(name, own)}")
    return getattr(module, name)


def describe_in(error: BaseException, file: str) -> str:
    """The error, with the line of the user's file that it came through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return describe(error) + (f" ({Path(file).name} line {lines[-1]})" if lines else "")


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
