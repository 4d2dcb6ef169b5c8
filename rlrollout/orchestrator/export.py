"""Writes a checkpoint as a plain `transformers` model folder."""

import shutil
import tempfile
from pathlib import Path
from typing import Literal

from rlrollout.config.paths import absolute
from rlrollout.errors import InputError, RunError, describe, not_found
from rlrollout.model.source import TINKER_FILE
from rlrollout.store.discovery import find_checkpoint
from rlrollout.store.files import read_json


def export(
    run: str | Path, out: str | Path, *, dtype: Literal["float32", "bfloat16"] = "float32", best: bool = False
) -> Path:
    """Any adapter is merged. bfloat16 halves the size, and rounds away the smallest of the learned changes."""
    source, destination = absolute(run), absolute(out)
    if not source.exists():
        raise not_found("Run", source)
    found = find_checkpoint(source, best=best)
    if found is None:
        raise InputError(f"'{run}' is neither a run nor one of its checkpoints.")
    if found[1].state()["config"]["env"]["kind"] == "gymnasium":
        raise InputError(f"'{run}' holds no language model. Its networks are in '{found[1].path}', as safetensors.")
    if (file := found[1].path / TINKER_FILE).exists():
        raise InputError(
            f"The adapter of '{run}' is on Tinker. Run: tinker checkpoint download {read_json(file)['sampler']}"
        )
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise InputError(f"'{out}' exists already. Name a new or empty folder.")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{destination.name}.", dir=destination.parent))
    except OSError as error:
        raise InputError(f"Cannot write to '{out}': {error.strerror}.") from None
    try:
        from rlrollout.model.loading import write_model_folder

        write_model_folder(str(found[1].path), scratch / "model", dtype)
        (scratch / "model").replace(destination)
    except OSError as error:
        raise RunError(f"Cannot write to '{out}'. {describe(error)}") from error
    finally:
        shutil.rmtree(scratch)
    return destination
