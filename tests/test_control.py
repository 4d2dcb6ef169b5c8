import json
import math
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import rlrollout
from rlrollout.batches import Batch
from rlrollout.learner.small_network import ActorCritic
from rlrollout.model.small_network import starting_weights
from rlrollout.sampler.small_policy import SmallPolicy
from rlrollout.types import PolicyShape

COUNTER = """
import gymnasium, numpy as np

class Env(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 100, (1,))
    action_space = gymnasium.spaces.Discrete(3, start=5)

    def __init__(self, ends=None, trouble=None, every=1):
        self.ends, self.trouble, self.every, self.seen = ends, trouble, every, np.zeros(1, np.float32)

    def reset(self, seed=None, options=None):
        self.seen[:], self.seed = 0, seed  # always the same array
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.seen += 1
        if self.seen[0] == 2 and self.seed % self.every == 0:
            if self.trouble == "raise":
                raise ValueError("the motor burnt out")
            if self.trouble == "spoil":
                return self.seen, float("nan"), False, False, {}
        over = self.seen[0] == 3
        return self.seen, 1.0, over and self.ends == "terminated", over and self.ends == "truncated", {}
"""


@pytest.fixture
def counter(project):
    (project.folder / "env.py").write_text(COUNTER)
    project.config.write_text(
        "run: {dir: runs/a, steps: 4}\nenv: {kind: gymnasium, target: 'env.py:Env', args: {ends: terminated}}\n"
        "rollout: {env_steps: 64}\nlearner: {epochs: 2}\neval: {tasks: 4}\n"
    )
    return project


def test_cartpole_learns_without_transformers_or_ray(project):
    script = """
        import json, sys, rlrollout
        summary = rlrollout.train("cartpole", ["run.dir=runs/a"])
        print(json.dumps([summary, sorted({"transformers", "ray"} & set(sys.modules))]))
    """
    summary, imported = json.loads(subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)]))
    assert imported == []
    assert summary["first_eval"]["reward_mean"] < 200 and summary["last_eval"]["reward_mean"] >= 475
    project.assert_counts_add_up()
    assert max(step["logprob_gap"] for step in project.lines("metrics.jsonl")) < 1e-5
    scores = rlrollout.evaluate(project.run, against="cartpole")
    assert scores["reward_mean"] == summary["last_eval"]["reward_mean"] and scores["against"]["losses"] == 0


def test_two_agents_learn_a_code_with_separate_policies(project):
    summary = rlrollout.train("signals", ["run.steps=25"])
    assert summary["first_eval"]["success_rate"] < 0.4 and summary["last_eval"]["success_rate"] > 0.7


def test_continuous_actions_are_learned_within_their_bounds(counter):
    (counter.folder / "env.py").write_text(
        COUNTER.replace("Discrete(3, start=5)", "Box(10, 20, (2, 1))").replace(
            "self.seen, 1.0,", "self.seen, -abs(action - [[13], [17]]).sum(),"
        )
    )
    summary = rlrollout.train(
        counter.config, ["run.steps=25", "rollout.env_steps=256", "learner.epochs=10", "learner.lr=0.005"]
    )
    assert summary["first_eval"]["reward_mean"] < -11 and summary["last_eval"]["reward_mean"] > -4


@pytest.mark.parametrize("ends", ["terminated", "truncated", "null"])
def test_only_termination_stops_the_bootstrap_and_no_advantage_crosses_an_episodes_end(counter, ends):
    settings = [f"env.args.ends={ends}", "env.max_steps=3", "env.pool_size=1", "control.gamma=0.9"]
    with rlrollout.Run(counter.config, [*settings, "control.gae_lambda=0.5"]) as run:
        columns = run.sample(env_steps=5).batch.policies["shared"]
    layers = starting_weights(run.config, {"shared": PolicyShape(1, 3, False)})["shared"]
    value = SmallPolicy(layers).values(np.arange(4.0)[:, None])
    first, second, third = (1 + 0.9 * value[1:] * [1, 1, ends != "terminated"]) - value[:3]
    whole = [first + 0.45 * (second + 0.45 * third), second + 0.45 * third, third]
    assert columns["next_observations"][:, 0].tolist() == [1, 2, 3, 1, 2]
    assert columns["advantages"] == pytest.approx([*whole, first + 0.45 * second, second], abs=1e-5)


@pytest.mark.parametrize("continuous", [False, True])
def test_sampler_and_learner_agree_with_torchs_distributions(continuous):
    layers = starting_weights(rlrollout.load_config("cartpole"), {"a": PolicyShape(3, 2, continuous)})["a"]
    chance = np.random.default_rng(0)
    layers = {name: np.float32(each + 0.2 * chance.normal(size=each.shape)) for name, each in layers.items()}
    policy, seen = SmallPolicy(layers), np.ones((20_000, 3), np.float32)
    actions = policy.choose(seen, 1.0, chance)
    logprobs, values, entropy = ActorCritic(layers).judge(torch.tensor(seen), torch.tensor(actions), True)
    outputs = torch.tensor(policy._outputs(0, seen))
    if continuous:
        normal = torch.distributions.Normal(outputs, torch.tensor(layers["log_std"]).exp())
        plain = torch.distributions.Independent(normal, 1)
    else:
        plain = torch.distributions.Categorical(logits=outputs)
    for ours in (logprobs.detach().numpy(), policy.logprobs(seen, actions)):
        np.testing.assert_allclose(ours, plain.log_prob(torch.tensor(actions)), atol=1e-4)
    np.testing.assert_allclose(values.detach(), policy.values(seen), atol=1e-4)
    assert entropy.item() == pytest.approx(plain.entropy().mean().item(), abs=1e-4)
    assert -logprobs.mean().item() == pytest.approx(entropy.item(), abs=0.03)  # so they were drawn from it


def test_the_hand_written_gradient_is_autograds():
    layers = starting_weights(rlrollout.load_config("cartpole"), {"a": PolicyShape(3, 2, False)})["a"]
    network, seen, actions = ActorCritic(layers), torch.randn(50, 3), torch.randint(2, (50,))
    logprobs, values, _ = network.judge(seen, actions, False)
    (logprobs * values).sum().backward()
    plain, hidden = {name: torch.tensor(each, requires_grad=True) for name, each in layers.items()}, seen
    for number in range(3):
        hidden = (hidden.tanh() if number else hidden) @ plain[f"{number}.weight"] + plain[f"{number}.bias"]
    (hidden[0].log_softmax(1)[range(50), actions] * hidden[1, :, 0]).sum().backward()
    for name, gradient in network.named(network.flat.grad).items():
        np.testing.assert_allclose(gradient, plain[name].grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("trouble", "words"), [("raise", "the motor burnt out (env.py line"), ("spoil", "was nan")])
def test_a_broken_episode_fails_alone_and_a_broken_environment_ends_the_run(counter, cli, trouble, words):
    assert cli("train", counter.config, f"env.args.trouble={trouble}", "env.args.every=4").exit_code == 0
    counter.assert_counts_add_up()
    failed = [episode for episode in counter.episodes if episode["status"] == "failed"]
    assert failed and all(words in episode["reason"] and episode["reward"] is None for episode in failed)
    assert {episode["reward"] for episode in counter.episodes if episode["status"] == "trained"} == {3}
    result = cli("train", counter.config, f"env.args.trouble={trouble}", "run.dir=b")
    assert result.exit_code == 1 and words in result.stderr


def test_an_environment_that_hangs_ends_the_run_at_the_deadline(counter, cli):
    (counter.folder / "env.py").write_text(COUNTER.replace("self.seen += 1", "import time; time.sleep(30)"))
    result = cli("train", counter.config, "rollout.deadline=0.2", "eval.tasks=0")
    assert result.exit_code == 1 and "0 of 64 steps after the deadline" in result.stderr
    assert "eval did not end" in cli("train", counter.config, "rollout.deadline=0.2", "run.dir=b").stderr


def test_a_run_resumes_and_another_starts_from_it(counter, cli):
    assert cli("train", counter.config).exit_code == 0
    assert cli("train", counter.config, "run.steps=6", "--resume").exit_code == 0
    assert [step["env_steps_total"] for step in counter.lines("metrics.jsonl")] == [64, 128, 192, 256, 320, 384]
    counter.assert_counts_add_up()
    assert cli("train", counter.config, "model.name=./runs/a", "run.dir=b").exit_code == 0
    assert "control.hidden" in cli("train", counter.config, "--resume", "control.hidden=[8]").stderr
    assert "do not fit" in cli("train", "cartpole", "model.name=./runs/a").stderr
    assert cli("export", "runs/a", "out").exit_code == 2


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("cartpole env.name=Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("cartpole env.args.wind=1", "wind"),
        ("cartpole env.name=null", "either env.name"),
        ("cartpole rollout.agent_steps=5", "env_steps or in agent_steps"),
        ("cartpole rollout.group_size=4", "rollout.group_size has no effect"),
        ("cartpole learner.loss=gspo", "ppo or cispo"),
        ("cartpole model.name=gpt2", "no run of env.kind gymnasium"),
        ("signals control.policies=shared", "other spaces"),
        ("signals control.policies={guide:a,waker:b}", "Did you mean 'walker'"),
        ("quickstart control.gamma=0.5", "env.kind gymnasium"),
        ("proxy ray.workers=2", "takes no Ray"),
    ],
)
def test_mistakes_are_named(project, cli, overrides, words):
    result = cli("train", *overrides.split(), "--dry-run")
    assert result.exit_code == 2 and words in result.stderr


def test_agents_that_leave_early_share_a_policy_and_count_as_agent_steps(counter):
    (counter.folder / "env.py").write_text(Path(__file__).with_name("relay_race.py").read_text())
    with rlrollout.Run(counter.config, ["env.pool_size=1", "control.fragment_steps=4"]) as run:
        batch = run.sample(agent_steps=10).batch
    assert (batch.env_steps, batch.agent_steps, list(batch.policies)) == (8, 12, ["shared"])
    assert [episode.metrics for episode in batch.episodes] == [{"reward/first": 2, "reward/second": 4}] * 2


def test_random_actions_are_uniform_and_say_so(counter):
    with rlrollout.Run("pendulum") as run:
        columns = run.sample(env_steps=4000, random_actions=True).batch.policies["shared"]
    assert abs(columns["actions"]).max() <= 1 and columns["actions"].std() == pytest.approx(3**-0.5, abs=0.02)
    assert columns["logprobs"] == pytest.approx(-math.log(2))


def test_fields_are_standardised_within_each_policy():
    batch = Batch({"a": {"x": np.array([1, 2, 3]), "y": np.ones(3)}, "b": {"x": np.array([10.0, 30.0]), "z": [7]}})
    result = rlrollout.standardize(batch, ["x", "y", "missing"]).policies
    assert result["a"]["x"] == pytest.approx([-(1.5**0.5), 0, 1.5**0.5]) and result["a"]["y"].tolist() == [0, 0, 0]
    assert result["b"]["x"].tolist() == [-1, 1] and result["b"]["z"] == [7]
    assert batch.policies["a"]["x"].tolist() == [1, 2, 3]
