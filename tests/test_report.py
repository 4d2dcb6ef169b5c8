import re
import shutil
import subprocess

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import rlrollout
from rlrollout.report import page
from rlrollout.report.charts import ticks

HOSTILE = "</pre></script><script>document.title='taken'</script><img src=x onerror=\"document.title='taken'\">"


def in_chromium(path, search=""):
    """The page as it stands once its script has run."""
    browser = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert browser, "These tests need Chromium."
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    options = ["--headless", "--no-sandbox", "--disable-gpu", *quiet, f"--user-data-dir={path.parent / 'profile'}"]
    command = [browser, *options, "--dump-dom", f"{path.as_uri()}#q={search}"]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def test_two_runs_are_compared_searched_and_shown_as_text(cli, project):
    rows = [{"prompt": f"{HOSTILE} word{number}x", "tier": number % 2} for number in range(20)]
    tiny.write_lines(project.folder / "tasks.jsonl", rows)
    for name in ("a", "<b>"):
        rlrollout.train(project.config, [f"run.dir=runs/{name}"])
    result = cli("report", "runs/a", "runs/<b>", "--out", "both.html")
    path = project.folder / "both.html"
    assert result.stdout.strip() == str(path)
    assert not re.search(r"https?://|<link|<img", path.read_text())
    held_out = project.lines("eval-episodes/step-000003.jsonl")[0]["task"]["prompt"].split()[-1]
    shown = in_chromium(path, held_out.upper())
    assert "<title>a, &lt;b&gt;</title>" in shown and "<img" not in shown and shown.count("<script") == 1
    assert re.search(r'id="matches">2 of \d+ shown', shown)  # its row of before and after, in each run
    assert "&lt;/pre&gt;&lt;/script&gt;" in shown
    for title in (
        "Held-out success",
        "Training reward",
        "Seconds a step",
        "Staleness",
        "Curriculum",
        "Before and after",
    ):
        assert title in shown


def test_a_page_keeps_to_its_budget_and_to_its_runs_privacy(project, monkeypatch):
    rlrollout.train(project.config, ["run.steps=6"])
    whole = rlrollout.write_report().read_text()
    monkeypatch.setattr(page, "_TRANSCRIPT_BYTES", 12_000)
    project.run.chmod(0o700)
    small = rlrollout.write_report(project.run, "small.html")
    assert 0 < small.read_text().count('class="row') < whole.count('class="row') / 2
    assert "spread over the run" in small.read_text() and not small.stat().st_mode & 0o077


def test_failed_and_gymnasium_runs_have_reports_and_mistakes_are_named(cli, project):
    project.reward("def score(completions): return 1 / 0")
    cli("train", "config.yaml")
    assert "ZeroDivisionError" in rlrollout.write_report(project.run).read_text()
    rlrollout.train("cartpole", ["run.steps=2", "run.dir=pole", "eval.tasks=2"])
    assert "Before and after" in rlrollout.write_report("pole").read_text()
    assert "Did you mean" in cli("report", "polo").stderr
    assert cli("report", "pole", "--out", "pole/metrics.jsonl").exit_code == 2


@given(st.floats(-1e30, 1e30), st.floats(0, 1e30))
def test_ticks_enclose_any_range(low, width):
    low, high = min(0, round(low, 12)), round(low, 12) + round(width, 12)
    marks, slack = ticks(low, max(low, high)), 1e-6 * (abs(low) + abs(high))
    assert 2 <= len(marks) <= 8 and marks[0] <= low + slack and marks[-1] >= high - slack


def test_trackers_get_each_step_offline(project, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "CACHE_DIR": project.folder, "CONFIG_DIR": project.folder}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    rlrollout.train(project.config, ["tracking={tensorboard:true,wandb:trial}"])
    steps = project.lines("metrics.jsonl")
    events = EventAccumulator(str(project.run / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("train/reward_mean")}
    assert logged == pytest.approx({step["step"]: step["reward_mean"] for step in steps})
    assert [event.step for event in events.Scalars("eval/success_rate")] == [0, 3]
    (record,) = project.run.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(step["grad_norm"]).encode() in record.read_bytes() for step in steps)
    assert b"question 1" not in record.read_bytes()
    wandb.teardown()
