import os
import pty
import re
import subprocess
from contextlib import suppress
from importlib import import_module

import pytest
from rich.console import Console

import rlrollout


@pytest.mark.parametrize("width", [80, 140])
def test_the_view_fits_leads_with_what_matters_and_shows_replies_as_text(project, width):
    with rlrollout.Run(project.config, ["run.steps=14"]) as run:
        run.wait()
    run.progress.recent_groups[-1][1][0].turns[0].text = "[bold red]hi[/]\x1b[2J\x07\nthere"
    console = Console(width=width, height=24)
    with console.capture() as capture:
        console.print(import_module("rlrollout.cli.dashboard").dashboard(run.progress, width, 24))
    text = capture.get()
    assert re.search(r"step +reward +success +grad.* useful.* trunc.* errors +stale.* queue .*gap", text)
    assert all(
        words in text for words in ("policy version 14", "queue depth", "tok/s", "left", "group rewards", "held out")
    )
    assert r"[bold red]hi[/]\x1b[2J\x07\nthere" in text and "\x1b" not in text
    assert "…" not in text and len(text.splitlines()) <= 24


def test_the_view_lists_workers_with_those_in_trouble_first(project):
    with rlrollout.Run("cartpole", ["run.steps=5", "eval.tasks=1"]) as run:
        run.wait()
    fine = {"state": "healthy", "host": "node", "in_flight": 1, "busy_seconds": 3, "replacements": 0}
    run.progress.workers = lambda: [fine | {"worker": n} for n in range(40)] + [fine | {"worker": 40, "state": "lost"}]
    console = Console(width=80, height=24)
    with console.capture() as capture:
        console.print(import_module("rlrollout.cli.dashboard").dashboard(run.progress, 80, 24))
    text = capture.get()
    assert re.search(r"40 +lost", text) and "40 of 41 workers healthy" in text and "steps/s" in text
    assert len(text.splitlines()) <= 24


def test_a_terminal_gets_the_live_view(project, executable):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    with subprocess.Popen(
        [executable, "train", "config.yaml"], stderr=theirs, stdout=subprocess.PIPE, env=environment
    ) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
        os.close(ours)
        assert process.stdout.read().startswith(b"Completed at step 3")
    assert process.returncode == 0 and b"group rewards" in shown and b"step 3/3" in shown


def test_a_stalled_step_says_what_it_waits_for(cli, project, monkeypatch):
    monkeypatch.setattr(import_module("rlrollout.cli.watching"), "HEARTBEAT_SECONDS", 0.2)
    project.reward("import time\ndef score(completions): return time.sleep(1) or list(range(len(completions)))")
    result = cli("train", "config.yaml", "run.steps=1", "eval.tasks=0")
    assert "still waiting for rollouts: 2 groups sampling, acting or being scored" in result.stderr
