"""Makes the paths in a config absolute, each from the folder of whatever set it."""

import os
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from rlrollout.config.environments import is_url
from rlrollout.config.schema import Config

SHIPPED = "experiments://"  # a path to a shipped file that holds wherever the package is installed
MODEL_KEYS = ("model.name", "distill.teacher")


def experiments_folder() -> Path:
    return Path(str(files("rlrollout.experiments")))


def absolute(path: str | Path, folder: Path = Path()) -> Path:
    return Path(os.path.normpath(folder.absolute() / Path(path).expanduser()))


def anchor_paths(config: Config, folder_of: Callable[[str], Path]) -> Config:
    def anchored(key: str, path: str) -> str:
        if path.startswith(SHIPPED):
            return str(absolute(path.removeprefix(SHIPPED), experiments_folder()))
        return _model_name(path, folder_of(key)) if key in MODEL_KEYS else str(absolute(path, folder_of(key)))

    return map_paths(config, anchored).replace("run", dir=config.run.dir and str(absolute(config.run.dir)))


def map_paths(config: Config, change: Callable[[str, str], str]) -> Config:
    """Applies `change(key, path)` to every file, folder and model that the config reads."""

    def changed(key: str, path: Any) -> Any:
        return [changed(key, each) for each in path] if isinstance(path, list) else path and change(key, path)

    def changed_function(key: str, name: str | None) -> str | None:
        if name is None or is_url(name):
            return name
        file, _, function = name.rpartition(":")
        return f"{change(key, file)}:{function}" if file else name

    env = config.env
    return (
        config.replace("model", name=changed("model.name", config.model.name))
        .replace("distill", teacher=changed("distill.teacher", config.distill.teacher))
        .replace("warm_start", path=changed("warm_start.path", config.warm_start.path))
        .replace("backend", weights_dir=changed("backend.weights_dir", config.backend.weights_dir))
        .replace("ray", files=changed("ray.files", config.ray.files))
        .replace(
            "env",
            **{key: changed(f"env.{key}", getattr(env, key)) for key in env.paths},
            **{key: changed_function(f"env.{key}", getattr(env, key)) for key in env.targets},
            reward=[
                reward.model_copy(update={"name": changed_function(f"env.reward.{index}.name", reward.name)})
                for index, reward in enumerate(env.reward)
            ],
        )
    )


def _model_name(name: str, folder: Path) -> str:
    path = absolute(name, folder)
    is_path = path.exists() or name.startswith((".", "/", "~", "runs/")) or name.count("/") > 1
    return str(path) if is_path else name
