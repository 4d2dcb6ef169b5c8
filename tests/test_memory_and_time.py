import pytest
import tiny
import torch

from rlrollout.errors import RunError
from rlrollout.learner.packing import PackedTree


def batch(learner):
    prompts = tiny.branching_prompts()
    return [tiny.make_group(prompts, tiny.sample(tiny.make_engine(learner), prompts), range(len(prompts)))]


@pytest.mark.parametrize("lora", ["null", "{rank:4}"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_recomputing_layers_gives_the_same_gradient(tmp_path, kind, lora):
    folder, gradients = tiny.save_model(tmp_path, kind), []
    for recompute in (False, True):
        learner = tiny.make_learner(folder, f"learner.recompute={recompute}", f"model.lora={lora}")
        learner.backward(learner.pack(batch(learner)))
        gradients.append(tiny.gradient(learner))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_many_bfloat16_passes_add_up_to_the_float32_gradient(tmp_path, kind):
    folder = tiny.save_model(tmp_path, kind)
    exact = tiny.make_learner(folder)
    rough, groups = tiny.make_learner(folder, "learner.micro_batch_tokens=1", dtype=torch.bfloat16), batch(exact) * 20
    for learner in (exact, rough):
        learner.backward(learner.pack(groups))
    assert (tiny.gradient(rough) - tiny.gradient(exact)).norm() < 0.03 * tiny.gradient(exact).norm()


def fail_above(tokens, monkeypatch, recomputing_helps=False):
    """Memory runs out in any pass of more tokens, after earlier passes have left their gradients."""
    real = PackedTree.logprobs

    def logprobs(tree, network, temperature):
        if tree.size > tokens and not (recomputing_helps and network.module.model.layers[0].gradient_checkpointing):
            raise torch.OutOfMemoryError
        return real(tree, network, temperature)

    monkeypatch.setattr(PackedTree, "logprobs", logprobs)


@pytest.mark.parametrize(("tokens", "words"), [(170, "micro_batch_tokens is now"), (120, "recompute their layers")])
def test_running_out_of_memory_changes_the_passes_and_not_the_step(model_folder, monkeypatch, caplog, tokens, words):
    roomy, cramped = tiny.make_learner(model_folder), tiny.make_learner(model_folder)
    groups = batch(roomy)
    expected = roomy.train(groups)
    fail_above(tokens, monkeypatch, recomputing_helps=True)
    assert cramped.train(groups)["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)
    assert words in caplog.text


def test_an_episode_that_never_fits_names_the_settings(model_folder, monkeypatch):
    learner = tiny.make_learner(model_folder)
    fail_above(100, monkeypatch)
    with pytest.raises(RunError, match=r"one episode of \d+ tokens.*rollout\.max_tokens.*model\.lora"):
        learner.train(batch(learner))


def test_a_steps_parts_add_up_and_a_slow_reward_is_named_as_the_bottleneck(cli, project):
    project.reward(
        "import random, time\ndef score(completions, **_):\n"
        "    time.sleep(1)\n    return [random.random() for _ in completions]"
    )
    result = cli("train", project.config, "rollout.max_staleness=0")
    for step in project.lines("metrics.jsonl"):
        parts = [step[f"{part}_seconds"] for part in ("sample", "env", "learn", "wait")]
        assert sum(parts) == pytest.approx(step["step_seconds"]) and min(parts[:3]) > 0
    assert project.summary["time"]["bottleneck"] == "the environment"
    assert "rollout.max_staleness" in result.stdout and "env.reward_workers" in result.stdout
