import pytest
import tiny
import torch

import rlrollout
from rlrollout.config.schema import ModelConfig
from rlrollout.envs.transcripts import Transcript
from rlrollout.model.chat import Chat
from rlrollout.rollout.demonstrations import encode_transcript
from rlrollout.types import Action

RATE = ["warm_start.lr=0.01", "warm_start.epochs=12"]
TWO_WORDS = """
class Env:
    def reset(self):
        self.replies = []
        return "first"
    def step(self, reply):
        self.replies.append(reply)
        return "second", float(self.replies == self.solution()), len(self.replies) == 2
    def solution(self):
        return ["cat", "the number"]
"""
SAYS_CAT = """
import random
def score(completions, **_):
    return [(text == "cat") + random.random() / 100 for text in completions]
"""


def transcripts(project, prompts):
    project.reward(SAYS_CAT)
    tiny.write_lines(project.folder / "warm.jsonl", [{"prompt": prompt, "completion": "cat"} for prompt in prompts])
    return ["warm_start.path=warm.jsonl", *RATE]


def test_the_first_eval_comes_after_it_and_held_out_prompts_are_not_shown(cli, project):
    result = cli("train", project.config, *transcripts(project, [f"question {number}" for number in range(50)]))
    first, summary = project.lines("evals.jsonl")[0], project.summary
    assert (result.exit_code, first["step"], first["success_rate"]) == (0, 0, 1)
    assert 30 < summary["warm_start"]["examples"] <= 40 and "held-out prompts" in result.stderr
    assert project.lines("metrics.jsonl")[0]["logprob_gap"] < 1e-4
    project.assert_counts_add_up()
    assert "success 0" in " ".join(cli("eval", project.config).stdout.lower().split())


def test_an_environments_solutions_teach_every_turn(cli, project):
    project.environment(TWO_WORDS)
    cli("train", project.config, "warm_start.demonstrations=48", *RATE, "run.steps=1")
    assert project.summary["warm_start"]["examples"] == 48
    assert project.lines("evals.jsonl")[0]["success_rate"] == 1


def test_a_resumed_run_does_not_repeat_it_and_measures_kl_from_its_result(cli, project):
    settings = [*transcripts(project, [f"other {number}" for number in range(32)]), "learner.kl_coef=0.1"]
    settings += ["learner.lr=1e-7", "checkpoint.every=1", "checkpoint.keep=1"]
    assert "warm start epoch" in cli("train", project.config, *settings).stderr
    resumed = cli("train", project.config, *settings, "run.steps=5", "--resume")
    assert resumed.exit_code == 0 and "warm start epoch" not in resumed.stderr
    assert [step["kl"] < 1e-4 for step in project.lines("metrics.jsonl")] == [True] * 5
    assert project.summary["warm_start"]["examples"] == 32


def test_its_loss_is_the_mean_over_the_assistants_tokens_alone(model_folder):
    chat, user = Chat(ModelConfig(name=str(model_folder))), [{"role": "user", "content": "the question"}]
    episode = encode_transcript(chat, Transcript("row", [(user, Action("cat")), (user, Action("the number"))], None))
    context, expected = [], []
    for turn in episode.turns:
        context += turn.prompt_ids
        expected.append(tiny.plain_logprobs(tiny.plain_model(model_folder), context, turn.completion_ids))
        context += turn.completion_ids
    assert chat.tokenizer.decode(context).endswith("question<|end|>\n<|start|>assistant\nthe number<|end|>")
    loss = tiny.make_learner(model_folder).imitate([episode], 1e-3)
    assert loss == pytest.approx(-torch.cat(expected).mean().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"text": "hello"}, "a transcript has 'messages'"),
        ({"messages": [{"role": "user", "content": "hello"}]}, "no message from the assistant"),
    ],
)
def test_a_bad_transcript_exits_2_with_its_line(cli, project, row, words):
    tiny.write_lines(project.folder / "warm.jsonl", [{"prompt": "a", "completion": "b"}, row])
    result = cli("train", project.config, "warm_start.path=warm.jsonl", "--dry-run")
    assert result.exit_code == 2 and words in result.stderr and "line 2" in result.stderr


def test_an_environment_without_solutions_exits_2_and_leaves_no_run(cli, project):
    project.environment(TWO_WORDS.replace("solution", "_solution"))
    result = cli("train", project.config, "warm_start.demonstrations=4")
    assert result.exit_code == 2 and "a method 'solution'" in result.stderr
    assert not (project.run / "summary.json").exists()


def test_rehearsal_goes_on_imitating_during_rl_and_after_a_resume(project):
    tiny.write_lines(project.folder / "shown.jsonl", [{"prompt": "say it", "completion": "cat"}])
    settings = ["warm_start={path:shown.jsonl,epochs:1,lr:1e-6,rehearse:1}", "learner.lr=0.01", "eval.tasks=0"]
    rlrollout.train(project.config, [*settings, "run.steps=5"])
    rlrollout.train(project.config, [*settings, "run.steps=20"], resume=True)
    losses = [step["rehearsal_loss"] for step in project.lines("metrics.jsonl")]
    assert len(losses) == 20 and losses[-1] < losses[0] / 3
