"""Hydra composition of one config with its `defaults:` and groups."""

import json
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf

from rlrollout.errors import InputError, suggest

_PRIMARY = "rlrollout_primary"
_hydra_lock = threading.Lock()  # Hydra keeps its state in globals


@dataclass
class Composition:
    values: DictConfig
    origins: list[tuple[DictConfig, Path]]  # each layer with its folder, in the order merged

    def folder_of(self, key: str) -> Path:
        """The folder of the last layer that set a key, or a value that contains it."""
        for layer, folder in reversed(self.origins):
            node = OmegaConf.to_container(layer)
            for part in key.split("."):
                if not isinstance(node, dict) or (part.isdigit() and "name" in node):
                    return folder
                if part not in node:
                    break
                node = node[part]
            else:
                return folder
        return Path()


def parse_override(text: str) -> Override:
    parser = OverridesParser.create()
    key, equals, value = text.partition("=")
    if not equals and not text.startswith("~"):
        raise InputError(f"Cannot read the override '{text}'. Write it as key=value, such as run.steps=50.")
    # Hydra's grammar has no bare commas, brackets or accents in text, so such a value is quoted for it.
    attempts = [text] if value.startswith(("[", "{")) else [text, "{}='{}'".format(key, value.replace("'", "\\'"))]
    for attempt in attempts:
        try:
            override = parser.parse_overrides([attempt])[0]
        except (HydraException, ValueError):
            continue
        if not override.is_sweep_override():
            return override
    raise InputError(f"Cannot read the override '{text}'. Check its key, brackets and quotes.")


def compose_config(primary: DictConfig, folders: list[Path], overrides: list[Override]) -> Composition:
    """`folders` are searched in order for defaults and groups; the first is the primary config's own."""
    choices = [override for override in overrides if _chooses_group(override, folders)]
    composition = _compose_files(primary, folders, choices)
    OmegaConf.set_struct(composition.values, False)
    for override in overrides:
        if override in choices:
            continue
        key = override.key_or_group
        if override.is_delete():
            parent, _, name = key.rpartition(".")
            section = OmegaConf.select(composition.values, parent)
            if not isinstance(section, DictConfig) or name not in section:
                raise InputError(f"Cannot remove '{key}': the config does not set it.")
            del section[name]
            continue
        layer = OmegaConf.create()
        for target in (composition.values, layer):
            OmegaConf.update(target, key, override.value(), merge=True, force_add=True)
        composition.origins.append((layer, Path()))
    return composition


def _chooses_group(override: Override, folders: list[Path]) -> bool:
    is_group = any(any((folder / override.key_or_group).glob("*.yaml")) for folder in folders)
    return is_group and not isinstance(override.value(), dict)


def _compose_files(primary: DictConfig, folders: list[Path], choices: list[Override]) -> Composition:
    if "defaults" not in primary and not choices:
        return Composition(primary, [(primary.copy(), folders[0])])
    if not isinstance(primary.get("defaults", ListConfig([])), ListConfig):
        raise InputError("defaults: expected a list, such as [quickstart, _self_].")
    search_path = f"hydra.searchpath={json.dumps([f'file://{folder}' for folder in folders[1:]], ensure_ascii=False)}"
    with _hydra_lock, warnings.catch_warnings(), initialize_config_dir(str(folders[0]), version_base="1.3"):
        warnings.filterwarnings("ignore", message=".*_self_")  # a file's own values win unless it says otherwise
        ConfigStore.instance().store(_PRIMARY, primary)
        loader = GlobalHydra.instance().config_loader()
        try:
            listed = loader.compute_defaults_list(_PRIMARY, [search_path], RunMode.RUN).overrides.known_choices
            arguments = [search_path, *(_group_argument(choice, choice.key_or_group in listed) for choice in choices)]
            values = compose(_PRIMARY, arguments)
            entries = loader.compute_defaults_list(_PRIMARY, arguments, RunMode.RUN).defaults
        except MissingConfigException as error:
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            options = {file.stem for folder in folders for file in (folder / group).glob("*.yaml")}
            raise InputError(f"There is no config '{error.missing_cfg_file}'. {suggest(name, options)}") from None
        except (HydraException, ValueError, RecursionError) as error:
            raise InputError(f"Cannot compose the config: {error}") from None

    origins = []
    for entry in entries:
        files = (folder / f"{str(entry.config_path).removesuffix('.yaml')}.yaml" for folder in folders)
        if entry.config_path == _PRIMARY:
            origins.append((primary, folders[0]))
        elif file := next(filter(Path.is_file, files), None):
            layer = OmegaConf.create()
            if entry.package:
                OmegaConf.update(layer, entry.package, OmegaConf.load(file))
            else:
                layer.merge_with(OmegaConf.load(file))
            origins.append((layer, file.parent))
    return Composition(values, origins)


def _group_argument(choice: Override, listed: bool) -> str:
    text = str(choice.input_line).lstrip("+")
    return text if listed or choice.is_delete() else f"+{text}"
