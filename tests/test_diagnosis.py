import json

import pytest

import rlrollout
from rlrollout.orchestrator.health import Health


def test_check_describes_a_run_that_can_learn_and_writes_nothing(cli, project):
    before = set(project.folder.iterdir())
    result = json.loads(cli("check", "config.yaml", "--json", "--groups", 5).stdout)
    assert (result["can_learn"], result["groups"], result["episodes"], result["failed"]) == (True, 5, 20, 0)
    assert result["reward_spread"] > 0 and result["run_seconds"] == pytest.approx(3 * result["step_seconds"])
    assert result["samples"][0]["reward"] == result["reward_range"][1] and result["peak_memory_gb"] > 0.1
    assert "rollout.max_new_tokens" in result["warnings"][0]
    assert set(project.folder.iterdir()) - before <= {project.folder / "__pycache__"}
    assert rlrollout.check("cartpole", groups=1)["can_learn"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("[0.25] * len(completions)", "always 0.25"),
        ("[1.0] * len(completions)", "solves these tasks already"),
        ("[float('nan')] * len(completions)", "gave nan"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_check_says_why_a_run_cannot_learn(cli, project, body, words):
    project.reward(f"def score(completions): return {body}")
    result = cli("check", "config.yaml", "--groups", 2)
    assert result.exit_code == 1 and words in result.stdout.splitlines()[-1]


@pytest.mark.parametrize(("body", "groups"), [("0.5", range(30, 36)), ("len(prompts[0]) / 99", range(64, 70))])
def test_one_reward_everywhere_ends_a_run_sooner_than_rewards_that_are_equal_within_groups(cli, project, body, groups):
    project.reward(f"def score(prompts): return [{body}] * len(prompts)")
    result = cli("train", "config.yaml")
    assert result.exit_code == 1 and "Nothing to learn" in result.stderr
    assert project.summary["episodes"]["started"] // 4 in groups


def observe(*steps):
    health = Health(rlrollout.load_config("quickstart"))
    for step in steps:
        health.observe_step({"entropy": 1.0, "success_rate": 0.2, "logprob_gap": 0.01} | step)


def test_collapsed_entropy_is_named_unless_the_tasks_are_solved(caplog):
    observe(*[{"entropy": 0.001, "success_rate": 0.95}] * 9)
    assert not caplog.text
    observe(*[{"entropy": 0.001}] * 5)
    assert "Entropy has collapsed" in caplog.text and "learner.lr" in caplog.text


def test_a_growing_gap_is_named_and_a_huge_one_ends_the_run(caplog):
    observe(*[{"logprob_gap": 0.06}] * 20)
    assert not caplog.text
    observe(*[{}] * 5, *[{"logprob_gap": 0.06}] * 5)
    assert "up from 0.01" in caplog.text and "model.dtype" in caplog.text
    with pytest.raises(rlrollout.RunError, match=r"model\.dtype"):
        observe(*[{"logprob_gap": 2.0}] * 5)


def test_the_best_checkpoint_outlives_a_collapse(cli, project):
    project.reward("""
    import random
    def score(completions, trainer_state):
        return [(trainer_state.global_step == 3) + random.random() / 2 for _ in completions]
    """)
    settings = ["run.steps=8", "eval.every=1", "checkpoint.every=2", "checkpoint.keep=1", "rollout.max_staleness=0"]
    assert "The best checkpoint is of step 3" in cli("train", "config.yaml", *settings).stdout
    assert [each.name for each in sorted((project.run / "checkpoints").iterdir())] == ["step-000003", "step-000008"]
    assert rlrollout.evaluate(project.run, best=True)["step"] == project.summary["best_eval"]["step"] == 3
    assert cli("export", project.run, "out", "--best").exit_code == 0
