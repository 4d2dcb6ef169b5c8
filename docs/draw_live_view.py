"""Trains the quickstart for most of its steps, and draws its live view as `live-view.svg`."""

import io
import tempfile
from importlib import import_module
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console

import rlrollout

WIDTH, HEIGHT, STEP = 96, 25, 20


def draw(version):
    if version == STEP:
        run.progress.begin("learning")
        console.print(import_module("rlrollout.cli.dashboard").dashboard(run.progress, WIDTH, HEIGHT))
        run.stop()


console = Console(file=io.StringIO(), width=WIDTH, record=True, force_terminal=True)
with tempfile.TemporaryDirectory() as folder, rlrollout.Run("quickstart", [f"run.dir={folder}"]) as run:
    run.on_weight_sync(draw)
    run.wait()
before, _, after = CONSOLE_SVG_FORMAT.partition("@font-face")
without_fonts = before + after[after.index(".{unique_id}-matrix") :]  # which would be fetched from elsewhere
picture = console.export_svg(title="rlrollout train quickstart", code_format=without_fonts)
Path(__file__).with_name("live-view.svg").write_text(picture)
