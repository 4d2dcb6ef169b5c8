"""Which files another machine needs, and where they lie once they are there. No disk is taken to be shared."""

import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rlrollout.config.paths import MODEL_KEYS, map_paths
from rlrollout.config.schema import Config
from rlrollout.errors import InputError, not_found
from rlrollout.model.source import ADAPTER_CONFIG, adapter_base

CHUNK_BYTES = 32 << 20

_LARGEST_NEIGHBOUR = 10 << 20
_MOST_NEIGHBOURS, _MOST_NEIGHBOUR_BYTES = 5000, 200 << 20
_FOLDERS_OF_OTHER_THINGS = ("run.json", "pyvenv.cfg", "conda-meta", "model.safetensors", "model.safetensors.index.json")
_NOT_FOR_LOADING = ("optimizer.safetensors", "state.json")


@dataclass
class Parcel:
    files: dict[Path, Path] = field(default_factory=dict)  # by the path that the config knows: where to read it

    def add(self, files: Iterable[Path]) -> None:
        self.files |= {file: file for file in files if file.is_file()}

    def add_folder(self, folder: Path) -> None:
        self.add(folder.rglob("*"))

    def add_model(self, name: str | None) -> None:
        """A model from the Hub is left to each machine."""
        if name and Path(name).is_absolute():
            self.add(file for file in Path(name).iterdir() if file.name not in _NOT_FOR_LOADING)
            self.add_model(adapter_base(name))


def inputs_of(config: Config, copies: Path) -> Parcel:
    """What a rollout worker reads. All but the model is copied, so that a later worker gets the same as the first."""
    parcel, code_folders = Parcel(), set()

    def note(key: str, name: str) -> str:
        if key.startswith(("env.", "ray.")):
            if not (path := Path(name)).exists():
                raise not_found(key, path)
            parcel.add(path.rglob("*") if path.is_dir() else [path])
            if path.suffix == ".py" and key.startswith("env."):
                code_folders.add(path.parent)
        return name

    map_paths(config, note)
    for folder in code_folders:
        size = 0
        for count, file in enumerate(_neighbours(folder), 1):
            parcel.add([file])
            if count > _MOST_NEIGHBOURS or (size := size + file.stat().st_size) > _MOST_NEIGHBOUR_BYTES:
                raise InputError(
                    f"Ray's workers are sent the folder of your code, and '{folder}' holds more than "
                    f"{_MOST_NEIGHBOURS} files or {_MOST_NEIGHBOUR_BYTES >> 20} MB. Give the code a folder of its own."
                )
    for number, file in enumerate(parcel.files):
        try:
            parcel.files[file] = shutil.copyfile(file, copies / str(number))
        except OSError as error:
            raise InputError(f"Cannot copy '{file}' for Ray's workers: {error.strerror}.") from None
    if config.env.kind != "gymnasium":
        parcel.add_model(config.model.name)
    return parcel


def _neighbours(folder: Path) -> Iterator[Path]:
    for parent, folders, files in folder.walk(follow_symlinks=True):
        if parent != folder and any(marker in (*files, *folders) for marker in _FOLDERS_OF_OTHER_THINGS):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        visible = (parent / name for name in files if not name.startswith("."))
        yield from (file for file in visible if file.is_file() and file.stat().st_size <= _LARGEST_NEIGHBOUR)


def under(root: Path, path: str | Path) -> Path:
    """Whole paths are kept, so that files stay beside each other."""
    return root / Path(path).relative_to("/")


def settle_in(config: Config, root: Path) -> Config:
    """The config, with its paths at the copies under `root`."""

    def moved(key: str, name: str) -> str:
        return name if key in MODEL_KEYS and not Path(name).is_absolute() else str(under(root, name))

    for file in root.rglob(ADAPTER_CONFIG):
        adapter = json.loads(file.read_bytes())
        adapter["base_model_name_or_path"] = moved("model.name", adapter["base_model_name_or_path"])
        file.write_text(json.dumps(adapter), encoding="utf-8")
    return map_paths(config, moved)
