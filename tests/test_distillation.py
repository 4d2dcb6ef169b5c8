from collections import Counter

import pytest
import tiny
import torch

from rlrollout.config.loading import load_config
from rlrollout.learner.learner import Learner
from rlrollout.sampler.scheduler import Sequence
from rlrollout.types import Completion, Request, Serving

PROMPT, HINTED = [5, 6, 7, 8], [5, 6, 40, 41, 7, 8]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Larger, of another family, and with a padded vocabulary."""
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), "qwen3", hidden_size=64, vocab_size=320)


def proxy_learner(folder, *overrides):
    config = load_config({"model": {"name": str(folder)}, "env": {"kind": "proxy"}}, overrides)
    return Learner(config, torch.device("cpu"), torch.float32)


def turn_group(reply, score, teacher_prompt=None, drawn=None):
    group = tiny.make_group([PROMPT], [reply], [score])
    turn = group.episodes[0].turns[0]
    turn.teacher_prompt_ids, turn.drawn_logprobs = teacher_prompt, drawn
    return group


def assert_gradient(learner, groups, model, loss):
    learner.backward(learner.pack(groups))
    loss.backward()
    expected = torch.cat([model.get_parameter(name).grad.flatten() for name in learner.optimizer.masters])
    torch.testing.assert_close(tiny.gradient(learner), expected, atol=2e-5, rtol=1e-3)


def distributions(model, prompt, reply):
    return model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)


@pytest.mark.parametrize(("method", "score_weight"), [("opd", 0), ("combine", 0.5)])
def test_the_advantage_is_the_weighted_score_plus_the_teachers_lead_on_hinted_turns(model_folder, method, score_weight):
    learner = proxy_learner(model_folder, f"env.method={method}", "distill.weight=2", "distill.reward_weight=0.5")
    model, (hinted, plain) = tiny.plain_model(model_folder), tiny.sample(tiny.make_engine(learner), [PROMPT] * 2)
    own, other = (tiny.plain_logprobs(model, PROMPT, reply.ids) for reply in (hinted, plain))
    lead = (tiny.plain_logprobs(model, HINTED, hinted.ids) - own).detach()
    objective = ((2 * lead - score_weight) * own).sum() + score_weight * other.sum()
    groups = [turn_group(hinted, -1, HINTED), turn_group(plain, 1)]
    assert_gradient(learner, groups, model, -objective / (len(own) + len(other)))


def test_top_k_is_the_kl_over_the_teachers_likeliest_tokens_and_the_rest(model_folder, teacher):
    learner = proxy_learner(model_folder, "env.method=opd", "distill.top_k=7", f"distill.teacher={teacher}")
    model, (hinted, plain) = tiny.plain_model(model_folder), tiny.sample(tiny.make_engine(learner), [PROMPT] * 2)
    theirs, tokens = distributions(tiny.plain_model(teacher), HINTED, hinted.ids).detach()[:, :300].exp().topk(7)
    ours = distributions(model, PROMPT, hinted.ids).exp().gather(1, tokens)
    ours, theirs = (torch.cat([shares, 1 - shares.sum(1, keepdim=True)], 1) for shares in (ours, theirs))
    loss = (ours * (ours / theirs).log()).sum() / (len(hinted.ids) + len(plain.ids))
    assert_gradient(learner, [turn_group(plain, 1), turn_group(hinted, 0, HINTED)], model, loss)


@pytest.mark.parametrize("top_k", [0, 20, 1000])
def test_a_teacher_that_is_the_student_teaches_nothing(model_folder, top_k):
    settings = [f"distill.teacher={model_folder}", f"distill.top_k={top_k}", "rollout.temperature=0.7"]
    learner = tiny.make_learner(model_folder, *settings)
    replies = tiny.sample(tiny.make_engine(learner), [PROMPT] * 4, temperature=0.7)
    metrics = learner.train([tiny.make_group([PROMPT] * 4, replies, [1] * 4)])
    assert abs(metrics["teacher_kl"]) < 1e-5 and metrics["grad_norm"] < 1e-3


@pytest.mark.parametrize(("temperature", "top_p"), [(0.6, 1), (1.5, 1), (1, 0.2), (0.7, 0.5)])
def test_a_clients_sampling_is_honoured_and_its_gradient_is_the_policys_own(model_folder, temperature, top_p):
    """Over the whole first-token distribution: the expected gradient is that of the policy's expected score."""
    learner, model = proxy_learner(model_folder, "learner.max_ratio=1000"), tiny.plain_model(model_folder)
    engine, serving = tiny.make_engine(learner), Serving(1.0, top_p)
    sequences = [Sequence(Request(PROMPT, 1, temperature, (seed,), None, serving)) for seed in range(6000)]
    engine.scheduler.waiting.extend(sequences)
    tiny.drain(engine)
    policy = distributions(model, PROMPT, [0])[0]
    shares, order = (policy.detach() / temperature).softmax(-1).sort(descending=True)
    kept = shares * (shares.cumsum(0) - shares < top_p)
    drawn = torch.zeros(300).scatter(0, order, kept / kept.sum())
    counts = Counter(sequence.completion.ids[0] for sequence in sequences)
    assert all(abs(counts[token] / 6000 - p) <= 5 * (p / 6000) ** 0.5 for token, p in enumerate(drawn.tolist()))

    replies = {each.completion.ids[0]: each.completion for each in sequences}
    groups = [  # a score that is scaled by its token's chance makes the sum an expectation
        turn_group(
            Completion([token], reply.policy_logprobs, [0]), token % 3 * float(drawn[token]), None, reply.logprobs
        )
        for token, reply in replies.items()
    ]
    assert_gradient(learner, groups, model, -sum(token % 3 * policy[token].exp() for token in replies) / len(replies))


def test_another_vocabulary_is_refused_at_start_up(project, cli, tmp_path):
    other = tiny.save_model(tmp_path / "other")
    file = other / "tokenizer.json"
    file.write_text(file.read_text().replace("<|other|>", "<|else|>"))
    result = cli("train", "config.yaml", f"distill.teacher={other}")
    assert result.exit_code == 2 and "another vocabulary" in result.stderr and not project.run.exists()
    assert "distill.teacher: " in cli("train", "config.yaml", "distill.teacher=./missing", "--dry-run").stderr


@pytest.mark.parametrize("top_k", [0, 50])
def test_an_ordinary_environment_learns_from_a_larger_teacher_with_no_reward(project, cli, teacher, top_k):
    settings = [f"distill.teacher={teacher}", f"distill.top_k={top_k}", "env.reward=[]", "eval.tasks=0"]
    sizes = ["run.steps=25", "rollout.group_size=16", "learner.lr=0.003"]
    assert cli("train", "config.yaml", *settings, *sizes).exit_code == 0
    distances = [step["teacher_kl"] for step in project.lines("metrics.jsonl")]
    assert sum(distances[-5:]) < 0.8 * sum(distances[:5])
