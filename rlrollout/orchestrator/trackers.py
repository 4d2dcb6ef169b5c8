"""Copies a run's figures to TensorBoard and to Weights & Biases. The run folder stays the record."""

import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlrollout.config.schema import Config, TrackingConfig
from rlrollout.envs.tasks import digest
from rlrollout.errors import describe, require_extra
from rlrollout.types import Json

logger = logging.getLogger(__name__)


def require_trackers(settings: TrackingConfig) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(settings, name):
            require_extra(name, name)


def numbers(record: Json, prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from numbers(value, f"{prefix}/{key}")
        elif isinstance(value, int | float) and key != "step":
            yield f"{prefix}/{key}", value


class Trackers:
    """Its methods block. A tracker that breaks is dropped with a warning, and costs the run nothing."""

    def __init__(self) -> None:
        self._writers: dict[str, Callable[[int, dict[str, float]], None]] = {}
        self._closers: list[Callable[[], object]] = []

    def open(self, config: Config, folder: Path, step: int) -> None:
        openers = {
            "tensorboard": lambda: self._open_tensorboard(folder, step),
            "wandb": lambda: self._open_wandb(config, folder),
        }
        for name in (name for name in openers if getattr(config.tracking, name)):
            try:
                openers[name]()
            except Exception as error:
                logger.warning(f"tracking.{name} is off. {describe(error)}")

    def log(self, prefix: str, record: Json) -> None:
        for name, write in list(self._writers.items()):
            try:
                write(record["step"], dict(numbers(record, prefix)))
            except Exception as error:
                logger.warning(f"tracking.{name} is off from here. {describe(error)}")
                del self._writers[name]

    def close(self) -> None:
        while self._closers:
            try:
                self._closers.pop()()
            except Exception as error:
                logger.warning(f"A tracker did not close. {describe(error)}")

    def _open_tensorboard(self, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        def write(step: int, figures: dict[str, float]) -> None:
            for name, value in figures.items():
                writer.add_scalar(name, value, step)

        # It hides what a crashed run logged beyond the checkpoint.
        writer = SummaryWriter(folder / "tensorboard", purge_step=step and step + 1, flush_secs=10)
        self._writers["tensorboard"] = write
        self._closers.append(writer.close)

    def _open_wandb(self, config: Config, folder: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # Figures and the config only: no console text, code, or facts about the machine.
        private: dict[str, Any] = {"console": "off", "disable_git": True, "disable_code": True, "silent": True}
        run = wandb.init(
            project=config.tracking.wandb,
            name=folder.name,
            group=digest(str(folder)),  # a resume is a further run of the group, since steps may repeat
            dir=folder,
            config=config.model_dump(mode="json"),
            reinit="create_new",
            settings=wandb.Settings(**private, x_disable_meta=True, x_disable_stats=True),
        )
        run.define_metric("*", step_metric="step")
        self._writers["wandb"] = lambda step, figures: run.log({"step": step, **figures})
        self._closers.append(run.finish)
