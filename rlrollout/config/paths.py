"""Makes the paths in a config absolute, each from the folder of whatever set it."""

import os
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from rlrollout.config.environments import is_url
from rlrollout.config.schema import Config
from rlrollout.errors import InputError, nearest

SHIPPED = "experiments://"  # a path to a shipped file that holds wherever the package is installed


def experiments_folder() -> Path:
    return Path(str(files("rlrollout.experiments")))


def absolute(path: str | Path, folder: Path = Path()) -> Path:
    return Path(os.path.normpath(folder.absolute() / Path(path).expanduser()))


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


def anchor_paths(config: Config, folder_of: Callable[[str], Path]) -> Config:
    def anchored(key: str, path: Any) -> Any:
        if isinstance(path, list):
            return [anchored(key, each) for each in path]
        if path and path.startswith(SHIPPED):
            return str(absolute(path.removeprefix(SHIPPED), experiments_folder()))
        return path and str(absolute(path, folder_of(key)))

    def anchored_function(key: str, name: str | None) -> str | None:
        if name is None or is_url(name):
            return name
        file, _, function = name.rpartition(":")
        return f"{anchored(key, file)}:{function}" if file else name

    env, teacher = config.env, config.distill.teacher
    return (
        config.replace("run", dir=config.run.dir and str(absolute(config.run.dir)))
        .replace("model", name=_model_name(config.model.name, folder_of("model.name")))
        .replace("distill", teacher=teacher and _model_name(teacher, folder_of("distill.teacher")))
        .replace("warm_start", path=anchored("warm_start.path", config.warm_start.path))
        .replace(
            "env",
            **{key: anchored(f"env.{key}", getattr(env, key)) for key in env.paths},
            **{key: anchored_function(f"env.{key}", getattr(env, key)) for key in env.targets},
            reward=[
                reward.model_copy(update={"name": anchored_function(f"env.reward.{index}.name", reward.name)})
                for index, reward in enumerate(env.reward)
            ],
        )
    )


def _model_name(name: str, folder: Path) -> str:
    path = absolute(name, folder)
    is_path = path.exists() or name.startswith((".", "/", "~", "runs/")) or name.count("/") > 1
    return str(path) if is_path else name
