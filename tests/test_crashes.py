import errno
import shutil
from pathlib import Path

import killing
import pytest
import tiny
from safetensors.torch import load_file, save_file

import rlrollout
from rlrollout.store import run_folder

OFTEN_EQUAL = "def score(completion_ids): return [ids[0] % 4 == 0 for ids in completion_ids]"
LONG = ["run.steps=45", "checkpoint.every=3", "eval.every=7", "learner.schedule=cosine", "learner.lr=1e-4"]

pytestmark = pytest.mark.xdist_group("kills")


def test_in_lock_step_a_killed_run_leaves_no_process_and_equals_an_undisturbed_one(project):
    project.reward(OFTEN_EQUAL)
    rlrollout.train(project.config, [*LONG, "rollout=lockstep", "run.dir=calm"])
    assert killing.train_and_kill(project.config, [*LONG, "rollout=lockstep", f"run.dir={project.run}"], 3, 10) == 3
    assert killing.record(project.run) == killing.record(project.folder / "calm")


def test_a_killed_asynchronous_run_skips_no_task_however_slow(project):
    project.reward("""
    import time
    def score(prompts, completion_ids):
        time.sleep(0.05 * prompts[0].endswith("7"))
        return [ids[0] % 4 == 0 for ids in completion_ids]
    """)
    assert killing.train_and_kill(project.config, [*LONG, "rollout.max_staleness=3", f"run.dir={project.run}"], 2, 10)
    assert killing.accounts_for_each_task_once(project.run, 40)
    project.assert_counts_add_up()


@pytest.mark.parametrize("failures", [1, 99])
def test_a_full_disk_never_leaves_a_checkpoint_ahead_of_the_logs(cli, project, monkeypatch, failures):
    real, left = run_folder.append_line, iter(range(failures, -99, -1))

    def append(path, record):
        if record["step"] >= 2 and next(left) > 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path, record)

    with monkeypatch.context() as patch:
        patch.setattr(run_folder, "append_line", append)
        result = cli("train", "config.yaml", "checkpoint.every=1")
    assert result.exit_code == 1 and "No space left" in result.stderr and "Traceback" not in result.stderr
    assert cli("train", "config.yaml", "--resume").exit_code == 0
    assert [step["step"] for step in project.lines("metrics.jsonl")] == [1, 2, 3]
    project.assert_counts_add_up()


def test_changed_tasks_or_weights_and_a_second_writer_are_refused_by_name(cli, project, model_folder):
    shutil.copytree(model_folder, "base")
    command = ["train", "config.yaml", "model.name=./base", "model.lora.rank=2", "--resume"]
    with rlrollout.Run(project.config, command[2:4]) as run:
        run.rollout(["hold the folder"])
        assert "Another process is writing" in cli(*command).stderr
        run.wait()
    tasks = (project.folder / "tasks.jsonl").read_text()
    (project.folder / "tasks.jsonl").write_text(tasks.replace("question", "riddle"))
    assert "the training tasks have changed" in cli(*command).stderr
    (project.folder / "tasks.jsonl").write_text(tasks)
    weights = {name: weight + 0.01 for name, weight in load_file("base/model.safetensors").items()}
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    result = cli(*command)
    assert result.exit_code == 2 and "weights of model.name" in result.stderr
    assert len(project.lines("metrics.jsonl")) == 3


@pytest.mark.parametrize(
    "sample", sorted((Path(__file__).parent / "data").glob("format-*")), ids=lambda path: path.name
)
def test_a_run_folder_of_each_format_opens_whole(cli, tmp_path, monkeypatch, sample):
    """A sample was written in the folder /project."""
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "project"))
    for file in (Path("run/config.yaml"), *Path("run").glob("checkpoints/*/state.json")):
        file.write_text(file.read_text().replace("/project", str(Path.cwd())))
    before = tiny.read_lines(Path("run/metrics.jsonl"))
    last_eval = tiny.read_lines(Path("run/evals.jsonl"))[-1]
    assert rlrollout.evaluate("run")["reward_mean"] == pytest.approx(last_eval["reward_mean"])
    assert rlrollout.evaluate("run", rescore="training")["episodes"] == sum(step["episodes"] for step in before)
    for command in (
        ["report", "run"],
        ["export", "run", "out"],
        ["train", "run/config.yaml", "run.steps=4", "--resume"],
    ):
        assert cli(*command).exit_code == 0
    after = tiny.read_lines(Path("run/metrics.jsonl"))
    assert after[: len(before)] == before and [step["step"] for step in after] == [1, 2, 3, 4]


def test_every_format_has_a_sample():
    for version in range(1, run_folder.FORMAT_VERSION + 1):
        assert (Path(__file__).parent / "data" / f"format-{version}" / "run" / "run.json").is_file()
