"""The contract of every sampler and learner, ours included."""

from statistics import fmean

import killing
import openai
import pytest
import tiny

import rlrollout

slow = pytest.mark.backends
ENGINES = [pytest.param("local", marks=slow), "vllm", "vllm-lora", pytest.param("tinker", marks=slow)]


@pytest.fixture(params=ENGINES)
def engine(request):
    """The overrides that put a run on it."""
    option, kind = request.config.getoption, request.param.removesuffix("-lora")
    settings = [f"backend.kind={kind}", *([f"model.name={option('--live-model')}"] if option("--live-model") else [])]
    if kind == "vllm":
        settings.append(f"backend.url={option('--vllm-url') or request.getfixturevalue('fake_vllm')().url}")
    if kind == "tinker":
        settings.append(f"backend.url={request.getfixturevalue('tinker_url')}")
    return settings + (["model.lora.rank=8"] if request.param in ("vllm-lora", "tinker") else [])


@pytest.fixture
def tolerance(request):
    return 0.1 if request.config.getoption("--live-model") else 1e-3  # a live server computes in bfloat16


def test_reward_rises_and_logprobs_agree_with_a_plain_forward_pass(project, engine, tolerance, request):
    # An adapter need not change the output layer, so that layer must be able to tell the liked tokens apart.
    plain = tiny.plain_model(rlrollout.load_config(project.config, engine).model.name)
    liked = set((plain.lm_head.weight[:, 0] > 0).nonzero()[:, 0].tolist())
    project.reward(f"def score(completion_ids): return [sum(t in {liked} for t in c) / len(c) for c in completion_ids]")
    rate = 1e-4 if request.config.getoption("--live-model") else 0.02
    settings = [
        "run.steps=25",
        f"learner.lr={rate}",
        "rollout.group_size=16",
        "rollout.max_new_tokens=3",
        "eval.tasks=2",
    ]
    rlrollout.train(project.config, [*engine, *settings])
    steps = project.lines("metrics.jsonl")
    assert fmean(step["reward_mean"] for step in steps[-8:]) > fmean(step["reward_mean"] for step in steps[:2]) + 0.1
    assert all(step["staleness_max"] <= 1 and (step["logprob_gap"] or 0) < tolerance for step in steps)
    assert any(step["logprob_gap"] is not None for step in steps[5:])
    first = [turn for episode in project.episodes for turn in episode["turns"] if set(turn["versions"]) == {0}]
    assert first
    for turn in first:
        expected = tiny.plain_logprobs(plain, turn["prompt_ids"], turn["completion_ids"]).tolist()
        assert turn["logprobs"] == pytest.approx(expected, abs=tolerance)
    project.assert_counts_add_up()
    again = rlrollout.evaluate(project.run)["reward_mean"]
    assert again == pytest.approx(project.summary["last_eval"]["reward_mean"], abs=5 * tolerance)


@slow
def test_a_run_resumes_after_a_kill(project, engine, tolerance):
    settings = [
        *engine,
        f"run.dir={project.run}",
        "run.steps=8",
        "checkpoint.every=1",
        "eval.tasks=0",
        "learner.lr=0.01",
    ]
    killing.kill_after_a_checkpoint(project.config, settings, project.run)
    before = len(list(project.run.glob("checkpoints/step-*")))
    with rlrollout.Run(project.config, [*settings, "rollout.max_staleness=0"], resume=True) as run:
        run.wait()
    assert before and run.progress.metrics[0]["step"] > 1 and run.progress.metrics[0]["logprob_gap"] < tolerance
    assert [step["step"] for step in project.lines("metrics.jsonl")] == list(range(1, 9))
    project.assert_counts_add_up()


@slow
@pytest.mark.parametrize("method", ["rl", "opd", "combine"])
def test_a_proxy_streams_and_learns_by_each_method(project, engine, tolerance, method):
    project.use(f"kind: proxy, port: 0, judge: null, method: {method}")
    with rlrollout.Run(project.config, [*engine, "run.steps=2", "rollout.max_staleness=4"]) as run:
        killing.wait_until(lambda: run.start().progress.url or run.done)
        with openai.OpenAI(base_url=run.progress.url, api_key="none") as client:
            for number in range(4):
                messages = [{"role": "user", "content": f"question {number}"}]
                chunks = list(
                    client.chat.completions.create(model="m", messages=messages, stream=True, temperature=0.5)
                )
                feedback = {"id": chunks[0].id, "score": number % 2 * 2 - 1, "hint": "the answer is cat"}
                client.post("/feedback", cast_to=object, body=feedback)
        summary = run.wait(300)
    first = project.lines("metrics.jsonl")[0]
    assert summary["episodes"]["trained"] == 4 and first["logprob_gap"] < tolerance and first["loss"] != 0
    assert ("teacher_kl" in first) == (method != "rl")
