"""From a file, an experiment's name or a mapping, plus overrides, to a checked `Config`; and back to YAML."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlrollout.config.compose import compose_config, parse_override
from rlrollout.config.paths import SHIPPED, absolute, anchor_paths, experiments_folder
from rlrollout.config.schema import Config
from rlrollout.config.validation import default_values, validate
from rlrollout.errors import InputError, not_found, require_file, suggest

ConfigSource = str | Path | Mapping[str, Any]

MAX_CONFIG_BYTES = 1 << 20
_MOST_VALUES, _DEEPEST = 100_000, 32


def find_config(source: str | Path) -> Path:
    """A file by that name, or else the shipped experiment."""
    path = absolute(source)
    experiments = {file.stem: file for file in experiments_folder().glob("*.yaml")}
    if not path.is_file() and str(source) in experiments:
        return experiments[str(source)]
    if not path.exists():
        if path.suffix or path.name != str(source):
            raise not_found("Config", path)
        names = [*experiments, *(file.name for file in Path().glob("*.yaml"))]
        raise InputError(f"'{source}' is neither a config file nor a shipped experiment. {suggest(path.name, names)}")
    require_file("Config", path)
    return path


def load_config(source: ConfigSource, overrides: Sequence[str] = (), *, needs_model: bool = True) -> Config:
    parsed = [parse_override(text) for text in overrides]
    try:
        if isinstance(source, Mapping):
            primary, folder = OmegaConf.create(dict(source)), Path.cwd()
        else:
            file = find_config(source)
            primary, folder = _read(file), file.parent
        composition = compose_config(primary, [folder, experiments_folder()], parsed)
        values = _resolve(composition.values)
    except yaml.YAMLError as error:
        raise InputError(f"The config is not valid YAML: {error}") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key or 'Config'}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError("The config is nested too deeply, or refers to itself.") from None
    if not needs_model and isinstance(values["model"], dict):
        values["model"].setdefault("name", "none")
    return anchor_paths(validate(values), composition.folder_of)


def dump_config(config: Config) -> str:
    """YAML that loads back to the same config."""
    return OmegaConf.to_yaml(_portable(config.model_dump(mode="json")))


def _read(file: Path) -> DictConfig:
    if file.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{file} is too large for a config: the limit is 1 MiB.")
    try:
        with file.open(encoding="utf-8") as text:
            _check_size(yaml.parse(text, yaml.SafeLoader), file)
        values = OmegaConf.load(file)
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error}") from None
    if not isinstance(values, DictConfig):
        raise InputError(f"{file} holds a list, but a config has keys such as 'model' and 'env'.")
    return values


def _check_size(events: Iterable[yaml.Event], file: Path) -> None:
    """Before anything is built, since a few aliases can stand for billions of values."""
    values, sizes, opened = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += (
            sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else isinstance(event, yaml.NodeEvent)
        )
        if values > _MOST_VALUES or len(opened) > _DEEPEST:
            raise InputError(
                f"{file} is too large or nested too deeply: the limit is {_MOST_VALUES:,} values, {_DEEPEST} deep."
            )


def _resolve(composed: DictConfig) -> dict[str, Any]:
    values = cast(dict[str, Any], OmegaConf.to_container(composed))
    for section, defaults in default_values(values).items():
        given = values.get(section)
        if given is None or isinstance(given, dict):
            values[section] = defaults | (given or {})
    resolved = OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)
    return cast(dict[str, Any], resolved)


def _portable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _portable(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_portable(inner) for inner in value]
    if not isinstance(value, str):
        return value
    if value.startswith(shipped := f"{experiments_folder()}/"):
        return SHIPPED + value.removeprefix(shipped)
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # or it would be read as an interpolation
