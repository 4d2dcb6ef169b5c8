"""`rlrollout init`."""

import shlex
import shutil
from pathlib import Path

from rlrollout.config.paths import experiments_folder
from rlrollout.errors import InputError

from .terminal import printable


def write_project(folder: Path, template: str) -> None:
    files = sorted(filter(Path.is_file, (experiments_folder() / "templates" / template).iterdir()))
    if taken := [file.name for file in files if (folder / file.name).exists()]:
        raise InputError(f"'{folder}' already has {', '.join(taken)}. Nothing was written; choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, folder / file.name)
    except OSError as error:
        raise InputError(f"Cannot write to '{folder}': {error.strerror}.") from None
    print(printable(f"Wrote {', '.join(file.name for file in files)} in {folder}."))
    print(printable(f"Train it with: rlrollout train {shlex.quote(str(folder / 'config.yaml'))}"))
