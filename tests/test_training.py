"""Whole runs on a tiny model, through the command line."""

import json
import shutil
import signal
import subprocess
import time

import psutil
import pytest
import tiny
import torch
from safetensors.torch import load_file

from rlrollout.store import checkpoints


@pytest.mark.parametrize(
    "overrides", [["learner.lr=1e-2"], ["model.lora.rank=8", "learner.lr=1e-2", "model.dtype=bfloat16"]]
)
def test_reward_rises_and_the_run_folder_tells_the_story(cli, project, overrides):
    # An adapter cannot change the output layer, so that layer must be able to tell the liked tokens apart.
    model = tiny.save_model(project.folder / "model", initializer_range=0.3)
    liked = (tiny.plain_model(model).lm_head.weight[:, 0] > 0).nonzero()[:, 0].tolist()
    project.reward(f"""
    def score(completion_ids):  # the members' rewards always differ a little, so the run is never mastered
        return [sum(token in {liked} for token in ids) / len(ids) + n / 1e6 for n, ids in enumerate(completion_ids)]
    """)
    result = cli(
        "train",
        "config.yaml",
        "run.steps=40",
        "checkpoint.every=8",
        "eval.every=15",
        "rollout.group_size=16",
        f"model.name={model}",
        *overrides,
    )
    assert result.exit_code == 0 and "Completed at step 40" in result.stdout
    metrics = project.lines("metrics.jsonl")
    rewards = [step["reward_mean"] for step in metrics]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.15
    assert [step["step"] for step in metrics] == [step["policy_version"] for step in metrics] == list(range(1, 41))
    assert [each["step"] for each in project.lines("evals.jsonl")] == [0, 15, 30, 40]
    kept = {int(path.name.removeprefix("step-")) for path in (project.run / "checkpoints").iterdir()}
    assert {32, 40, project.summary["best_eval"]["step"]} <= kept <= {15, 24, 30, 32, 40} and len(kept) in (3, 4)
    assert sum(line.startswith("step ") for line in result.stderr.splitlines()) == 40 and "\x1b" not in result.stderr
    assert sum(step["tokens_sampled"] for step in metrics) == sum(
        len(episode["turns"][0]["logprobs"]) for episode in project.episodes if episode["step"]
    )
    project.assert_counts_add_up()


@pytest.mark.parametrize(("staleness", "interval"), [(0, 1), (1, 1), (3, 2), (2, 3)])
def test_staleness_stays_within_its_bound_and_the_gap_is_watched(cli, project, staleness, interval):
    project.reward("""
    import random, time
    def score(completions):
        time.sleep(random.choice([0, 0, 0.05]))
        return [1] * 4 if random.random() < 0.3 and len(completions) == 4 else [random.random() for _ in completions]
    """)
    overrides = [f"rollout.max_staleness={staleness}", f"rollout.sync_interval={interval}", "run.steps=24"]
    assert cli("train", "config.yaml", *overrides).exit_code == 0
    lags = [each["step"] - 1 - each["policy_version"] for each in project.episodes if each["status"] == "trained"]
    metrics = project.lines("metrics.jsonl")
    assert min(staleness, 1) <= max(lags) == max(step["staleness_max"] for step in metrics) <= staleness
    gaps = [step["logprob_gap"] for step in metrics if step["logprob_gap"] is not None]
    assert len(gaps) >= 2 and max(gaps) < 1e-4
    assert all(
        each["policy_version"] % interval == 0 or each["policy_version"] == 20
        for each in project.episodes
        if each["turns"]
    )
    project.assert_counts_add_up()


def test_groups_are_kept_or_filtered_whole(cli, project):
    patterns = {
        "one": [1, 0, 0, 0],
        "three": [1, 1, 1, 0],
        "all": [1] * 4,
        "lone": [1, None, None, None],
        "gap": [1, None, 0, 0],
    }
    tiny.write_lines(
        project.folder / "tasks.jsonl", [{"prompt": name, "give": give} for name, give in patterns.items()]
    )
    project.reward("def score(give): return give[0]")
    assert cli("train", "config.yaml", "eval.tasks=0", "rollout=lockstep").exit_code == 0
    fates = {}
    for episode in project.episodes:
        fates.setdefault(episode["turns"][0]["prompt"], {})[episode["member"]] = episode["status"][:4]
    assert {name: " ".join(members.values()) for name, members in fates.items()} == {
        "one": "trai trai trai trai",
        "three": "trai trai trai trai",
        "all": "filt filt filt filt",
        "lone": "filt fail fail fail",
        "gap": "trai fail trai trai",
    }
    metrics = project.lines("metrics.jsonl")
    assert sum(step["episodes_failed"] for step in metrics) == project.summary["episodes"]["failed"]
    assert {step["groups_trained"] for step in metrics} == {2} and project.lines("evals.jsonl") == []


@pytest.mark.parametrize(
    ("body", "code", "status", "words"),
    [
        ("[0.0] * len(completions)", 1, "failed", ["always 0", "env.reward", "rollout.max_new_tokens"]),
        ("[1.0] * len(completions)", 0, "mastered", []),
        ("1 / 0", 1, "failed", ["groups in a row failed", "ZeroDivisionError", "reward.py line 1"]),
        ("0.5", 1, "failed", ["must return a list"]),
    ],
)
def test_a_run_with_nothing_to_learn_saves_evaluates_and_says_why(cli, project, body, code, status, words):
    project.reward(f"def score(completions): return {body}")
    result = cli("train", "config.yaml")
    assert (result.exit_code, project.summary["status"]) == (code, status)
    assert all(word in result.stderr.splitlines()[-1] for word in words) and "Traceback" not in result.stderr
    assert (project.run / "checkpoints" / "step-000000").is_dir() and len(project.lines("evals.jsonl")) == 1
    project.assert_counts_add_up()


def test_truncation_alone_only_warns(cli, project):
    result = cli("train", "config.yaml", "run.steps=6", "rollout.max_new_tokens=3")
    assert result.exit_code == 0 and "Raise rollout.max_new_tokens from 3" in result.stderr


def test_failures_and_long_replies_are_scored_on_request(cli, project):
    project.reward("def score(completion_ids): return [None if ids[0] % 2 else 1 for ids in completion_ids]")
    assert cli("train", "config.yaml", "env.failure_reward=-3", "rollout.overlong_tokens=4").exit_code == 0
    for episode in (each for each in project.episodes if each["step"]):
        ids = episode["turns"][0]["completion_ids"]
        assert episode["reward"] == (-3 if ids[0] % 2 else 1 - max(0, len(ids) - 2) / 4)


def test_a_prompt_too_long_for_the_model_is_refused_by_line(cli, project):
    with (project.folder / "tasks.jsonl").open("a") as file:
        file.write(json.dumps({"prompt": "1" * 2000}))
    result = cli("train", "config.yaml")
    assert result.exit_code == 2 and "tasks.jsonl line 51: the prompt has" in result.stderr


def test_init_writes_a_project_that_trains(cli, project, model_folder):
    assert cli("init", "new").exit_code == 0
    assert cli("train", "new/config.yaml", f"model.name={model_folder}", "run.steps=1", "eval.tasks=4").exit_code == 0
    (project.folder / "new" / "reward.py").write_text("mine")
    assert cli("init", "new").exit_code == 2 and (project.folder / "new" / "reward.py").read_text() == "mine"


def test_token_match_and_a_model_without_a_template(cli, project):
    model = tiny.save_model(project.folder / "gpt2", "gpt2", template=None)
    assert cli("train", "config.yaml", f"model.name={model}", "env.reward=[token_match,reward.py:score]").exit_code == 0
    turn = project.episodes[0]["turns"][0]
    assert tiny.make_tokenizer().decode(turn["prompt_ids"]) == turn["prompt"]
    assert "rewards/token_match" in project.lines("metrics.jsonl")[0]


def test_an_existing_run_is_never_overwritten(cli, project):
    cli("train", "config.yaml")
    before = {path: path.read_bytes() for path in project.run.rglob("*.json*")}
    result = cli("train", "config.yaml")
    assert result.exit_code == 2 and "--resume" in result.stderr
    for override, named in (("model.lora.rank=2", "model.lora"), ("env.holdout=0.5", "training tasks have changed")):
        result = cli("train", "config.yaml", "--resume", override)
        assert result.exit_code == 2 and named in result.stderr
    assert before == {path: path.read_bytes() for path in project.run.rglob("*.json*")}


@pytest.mark.parametrize("lora", ["null", "{rank:4}"])
def test_in_lock_step_a_resumed_run_equals_a_straight_one_whatever_the_timing(cli, project, lora):
    project.reward("""
    import random, time
    def score(completion_ids):
        time.sleep(random.random() / 50)
        return [ids[0] % 4 == 0 for ids in completion_ids]
    """)
    common = ["train", "config.yaml", "rollout=lockstep", f"model.lora={lora}", "model.dtype=bfloat16"]
    cli(*common, "run.steps=6", "run.dir=straight", "eval.every=2")
    cli(*common, "run.steps=3", "--resume")
    assert "Resuming from" in cli(*common, "run.steps=6", "--resume").stderr
    assert project.episodes == tiny.read_episodes(project.folder / "straight")
    assert project.summary["episodes"]["filtered"] > 0
    files = list((project.run / "checkpoints" / "step-000006").glob("*.safetensors"))
    assert len(files) == 2
    for file in files:
        straight = load_file(project.folder / "straight" / file.relative_to(project.run))
        torch.testing.assert_close(load_file(file), straight, atol=0, rtol=0)


def test_resume_takes_the_last_complete_checkpoint_and_logs_each_step_once(cli, project, monkeypatch):
    def full_disk(path):
        if "step-000004" in str(path):
            raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "flush_to_disk", full_disk)
        result = cli("train", "config.yaml", "run.steps=6", "checkpoint.every=2")
    assert result.exit_code == 1 and "No space left" in result.stderr
    (project.run / "checkpoints" / "step-000006").mkdir()
    with (project.run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    assert "step-000002" in cli("train", "config.yaml", "run.steps=6", "--resume").stderr
    assert [step["step"] for step in project.lines("metrics.jsonl")] == [1, 2, 3, 4, 5, 6]
    project.assert_counts_add_up()


def test_a_bare_resume_takes_that_configs_newest_run(cli, project):
    shutil.copy(project.config, project.folder / "other.yaml")
    for name in ("config.yaml", "config.yaml", "other.yaml"):
        cli("train", name, "run.dir=null", "run.steps=1")
    cli("train", "config.yaml", "run.dir=null", "run.steps=2", "--resume")
    assert [len(tiny.read_lines(run / "metrics.jsonl")) for run in sorted((project.folder / "runs").iterdir())] == [
        1,
        2,
        1,
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_saves_leaves_no_process_and_resumes(cli, project, executable, number):
    project.reward("import random\ndef score(completions): return [random.random() for _ in completions]")
    command = [executable, "train", "config.yaml", "run.steps=100000", "checkpoint.every=3", "rollout.max_staleness=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("step 5/") for line in process.stderr)
            children = psutil.Process(process.pid).children(recursive=True)
            assert "Another process" in cli("train", "config.yaml", "--resume").stderr
            process.send_signal(number)
            process.communicate(timeout=60)
        finally:
            process.kill()
    step = checkpoints.Checkpoints(project.run / "checkpoints").last().step
    if number != signal.SIGKILL:
        assert (process.returncode, project.summary["status"]) == (128 + number, "stopped")
        assert step == project.summary["step"] == len(project.lines("metrics.jsonl"))
        project.assert_counts_add_up()
    deadline = time.monotonic() + 10
    while any(child.is_running() and child.status() != "zombie" for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert cli("train", project.run / "config.yaml", "--resume", f"run.steps={step + 4}").exit_code == 0
    metrics = project.lines("metrics.jsonl")
    assert [each["step"] for each in metrics] == list(range(1, step + 5))
    assert max(each["staleness_max"] for each in metrics) <= 2
    assert {episode["group"] for episode in project.episodes} == set(range(2 * (step + 4)))
    project.assert_counts_add_up()


def test_a_copied_run_resumes_where_it_now_lies(cli, project):
    cli("train", "config.yaml", "run.steps=1")
    copy = shutil.copytree(project.run, project.folder / "copy")
    assert cli("train", "copy/config.yaml", "--resume", "run.steps=2").exit_code == 0
    assert [step["step"] for step in tiny.read_lines(copy / "metrics.jsonl")] == [1, 2]
    assert len(project.lines("metrics.jsonl")) == 1
    assert cli("train", "copy/config.yaml", "run.dir=again", "run.steps=1").exit_code == 0
    assert len(tiny.read_lines(project.folder / "again" / "metrics.jsonl")) == 1


def test_a_run_returns_to_an_earlier_checkpoint_and_nothing_is_deleted(project, cli):
    settings = ["checkpoint.every=1", "rollout.max_staleness=0"]
    assert cli("train", "config.yaml", *settings).exit_code == 0
    weights = (project.run / "checkpoints/step-000003/model.safetensors").read_bytes()
    refused = cli("train", "config.yaml", "--resume-from", 7)
    assert refused.exit_code == 2 and "0, 1, 2, 3" in " ".join(refused.stderr.split())
    assert cli("train", "config.yaml", *settings, "--resume-from", 1).exit_code == 0
    (aside,) = project.run.glob("rewound-*")
    for folder in (aside, project.run / "checkpoints"):
        assert (folder / "step-000003/model.safetensors").read_bytes() == weights
    assert [step["step"] for step in project.lines("metrics.jsonl")] == [1, 2, 3]
    project.assert_counts_add_up()
