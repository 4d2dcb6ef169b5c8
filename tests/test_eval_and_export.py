import json
import shutil

import pytest
import tiny
import torch
from transformers import AutoTokenizer

import rlrollout
from rlrollout.orchestrator.scores import compare, pass_at_k, wilson_interval
from rlrollout.types import Group, Task


def evaluate(cli, *arguments):
    result = cli("eval", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("lora", ["null", "{rank:4}"])
def test_eval_repeats_what_the_run_measured(cli, project, lora):
    overrides = ["run.steps=4", "eval.every=2", "checkpoint.every=2", "learner.lr=0.02", f"model.lora={lora}"]
    cli("train", "config.yaml", *overrides, "rollout.max_staleness=2", "rollout.sync_interval=3")
    logged = [each["reward_mean"] for each in project.lines("evals.jsonl")]
    targets = [["config.yaml"], [project.run / "checkpoints" / "step-000002"], []]
    assert [evaluate(cli, *target)["reward_mean"] for target in targets] == pytest.approx(logged)
    assert len(set(logged)) > 1
    shutil.move(project.run, project.folder / "moved")
    assert rlrollout.evaluate("moved")["reward_mean"] == pytest.approx(logged[-1])


def test_failed_episodes_are_counted_and_are_no_success(cli, project):
    tiny.write_lines(project.folder / "held.jsonl", [{"prompt": f"p{n}", "n": n} for n in range(10)])
    project.reward("def score(n): return [1 // (each > 1) for each in n]")
    arguments = ["config.yaml", "env.eval_path=held.jsonl"]
    result = evaluate(cli, *arguments)
    assert [result[key] for key in ("episodes", "scored", "failed")] == [10, 8, 2]
    assert [result[key] for key in ("reward_mean", "reward_mean_all", "success_rate", "success_rate_scored")] == [
        1,
        0.8,
        0.8,
        1,
    ]
    assert "8 scored, 2 failed" in cli("eval", *arguments).stdout
    assert [cli("eval", *arguments, "--min-success", gate).exit_code for gate in (0.8, 0.81, 80)] == [0, 3, 2]
    project.reward("def score(n): raise KeyError")
    assert cli("eval", *arguments).exit_code == 1


def test_pass_at_k_and_a_paired_comparison(cli, project):
    cli("train", "config.yaml", "run.steps=30", "learner.lr=0.01", "env.success_threshold=0.6", "rollout=lockstep")
    result = evaluate(cli, "eval.samples=4", "--against", "config.yaml")
    other = result["against"]
    assert result["episodes"] == other["episodes"] == 40
    assert other["pass_at_k"]["1"] == pytest.approx(other["success_rate"])
    assert other["pass_at_k"]["1"] < other["pass_at_k"]["2"] < other["pass_at_k"]["4"]
    assert other["difference"] == pytest.approx(result["success_rate"] - other["success_rate"])
    assert other["difference_ci"][0] > 0
    assert "0 better, 0 worse, 10 the same" in cli("eval", project.run, "--against", project.run).stdout


def test_a_run_is_never_scored_on_its_training_tasks(cli, project):
    cli("train", "config.yaml")
    assert evaluate(cli, "env.holdout=0.9", "eval.tasks=1000")["tasks"] == 10
    cli("train", "config.yaml", "eval.tasks=0", "run.dir=runs/all")
    for overrides in ([], ["eval.tasks=10"]):
        result = cli("eval", "runs/all", *overrides)
        assert result.exit_code == 2 and "env.eval_path" in result.stderr


def test_missing_targets_exit_2(cli, project):
    assert "There is no run" in cli("eval").stderr
    assert [
        cli(*command).exit_code for command in (["eval", "runs/b"], ["export", "runs/b", "out"], ["export", ".", "out"])
    ] == [2] * 3


def test_statistics_against_known_values():
    assert wilson_interval(0.8, 10) == pytest.approx([0.4902, 0.9433], abs=1e-4)
    assert wilson_interval(1, 64)[1] == 1 and wilson_interval(0, 64)[0] == 0
    assert pass_at_k(4, 1, 2) == 0.5

    def groups(outcomes):
        made = [Group.of(0, Task("t", "p"), 1) for _ in outcomes]
        for group, outcome in zip(made, outcomes, strict=True):
            group.episodes[0].success = outcome == "1"
        return made

    result = compare(groups("1111111001"), groups("0000000101"))
    assert (result["wins"], result["losses"], result["difference"], result["p_value"]) == (7, 1, 0.6, 18 / 256)


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("llama", "null"), ("mistral", "null"), ("llama", "{rank:4}"), ("gpt2", "{rank:4}"), ("gpt_neox", "null")],
)
def test_an_export_is_the_trained_model_in_plain_transformers(cli, project, kind, lora):
    base = tiny.save_model(project.folder / "base", kind)
    with rlrollout.Run("config.yaml", [f"model.name={base}", f"model.lora={lora}", "learner.lr=0.02"]) as run:
        run.wait()
        turn = run.rollout(["question"])[0].turns[0]
    assert cli("export", project.run, "out").exit_code == 0
    exported = tiny.plain_model("out")
    assert tiny.plain_logprobs(exported, turn.prompt_ids, turn.completion_ids).tolist() == pytest.approx(
        turn.logprobs, abs=1e-4
    )
    before = tiny.plain_logprobs(tiny.plain_model(base), turn.prompt_ids, turn.completion_ids)
    assert before.tolist() != pytest.approx(turn.logprobs, abs=0.01)
    assert torch.equal(exported.get_output_embeddings().weight, exported.get_input_embeddings().weight) == (
        kind != "mistral"
    )
    assert AutoTokenizer.from_pretrained("out").chat_template == tiny.TEMPLATE
    assert not list((project.folder / "out").glob("adapter*"))
    assert cli("export", project.run, "out").exit_code == 2


@pytest.mark.parametrize("lora", ["null", "{rank:4}"])
def test_a_run_can_start_from_another(cli, project, lora):
    cli("train", "config.yaml", "learner.lr=0.02", f"model.lora={lora}")
    assert cli("train", "config.yaml", "model.name=runs/a", "run.dir=runs/b", "model.lora.rank=2").exit_code == 0
    first, last = tiny.read_lines(project.folder / "runs/b/evals.jsonl")
    assert first["reward_mean"] == pytest.approx(project.lines("evals.jsonl")[-1]["reward_mean"])
    assert evaluate(cli, "runs/b")["reward_mean"] == pytest.approx(last["reward_mean"])
    assert cli("export", "runs/b", "out").exit_code == 0
    assert evaluate(cli, "config.yaml", "model.name=out")["reward_mean"] == pytest.approx(last["reward_mean"])


def test_a_checkpoint_that_another_run_builds_on_is_never_pruned(cli, project):
    cli("train", "config.yaml", "run.steps=1")
    cli("train", "config.yaml", "model.name=runs/a", "run.dir=runs/b", "model.lora.rank=2", "run.steps=1")
    cli("train", "config.yaml", "--resume", "checkpoint.every=1", "checkpoint.keep=1")
    assert sorted(path.name for path in (project.run / "checkpoints").iterdir()) == ["step-000001", "step-000003"]
    assert cli("export", "runs/b", "out").exit_code == 0
