import asyncio
import json
import stat
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
import tiny
import torch
from proxying import assistant, configure, serving, user, wait_for

from rlrollout.learner.learner import Learner
from rlrollout.proxy.voting import LocalJudge, best_hint, plurality, read_vote


def endings(project):
    return {each["turns"][0]["prompt"]: (each["status"], each["reward"]) for each in project.episodes}


@pytest.mark.parametrize(
    ("method", "trained"), [("rl", {"good", "bad"}), ("opd", {"bad", "tip"}), ("combine", {"good", "bad", "tip"})]
)
def test_each_method_trains_on_its_own_turns_and_a_failed_judgement_is_no_score(project, method, trained):
    settings = [f"env.method={method}", "rollout.groups_per_step=1", "env.judge_timeout=1"]
    with serving(project, *settings) as proxy:
        for said in ("good", "bad", "meh", "tip", "shrug", "boom", "nan", "hang"):
            proxy.converse(f"for {said}", said)
        proxy.settle()
        wait_for(lambda: proxy.status()["step"] == len(trained))
    ended = {prompt[4:]: ending for prompt, ending in endings(project).items() if prompt.startswith("for ")}
    assert {said for said, (status, _) in ended.items() if status == "trained"} == trained
    assert [ended[said] for said in ("boom", "nan", "hang")] == [("failed", None)] * 3
    assert (ended["meh"], ended["shrug"], ended["bad"][1]) == (("filtered", 0), ("filtered", None), -1)
    assert any("teacher_kl" in step for step in project.lines("metrics.jsonl")) == (method != "rl")
    assert [line["turn"] for line in project.lines("scores.jsonl")] == [1] * 8
    project.assert_counts_add_up()


def test_it_trains_on_the_sampled_ids_and_agrees_with_the_sampler_at_any_client_setting(project):
    with serving(project, "rollout.groups_per_step=3", "env.method=combine", "run.steps=1") as proxy:
        for settings in ({"temperature": 0}, {"temperature": 1.7}, {"top_p": 0.3}):
            proxy.converse(str(settings), "bad", **settings)
        proxy.run.wait()
    (step,), trained = project.lines("metrics.jsonl"), [each["turns"][0] for each in project.episodes[:3]]
    assert step["logprob_gap"] < 1e-4 and step["tokens_taught"] == sum(len(turn["completion_ids"]) for turn in trained)
    assert all(turn["drawn_logprobs"] not in (None, turn["logprobs"]) for turn in trained)
    assert "Hint: say cat" in tiny.make_tokenizer().decode(trained[0]["teacher_prompt_ids"])


def test_headers_win_over_body_fields_and_side_turns_are_only_served(project):
    with serving(project, "rollout.groups_per_step=9") as proxy:
        main = {"extra_headers": {"X-Session-Id": "s", "X-Turn-Type": "main"}, "extra_body": {"turn_type": "side"}}
        assert proxy.create(user("first"), **main).session_id == "s"
        proxy.say(user("bad"), extra_body={"session_id": "s", "turn_type": "side"})
        proxy.say(user("good"), extra_body={"session_id": "s", "session_done": "Yes"})
        proxy.say(user("bad"), extra_headers={"X-Session-Id": "s"})
        assert proxy.settle()["turns"]["started"] == 3
    assert [(line["conversation"], line["score"]) for line in project.lines("scores.jsonl")] == [("s", 1)]


def test_feedback_by_completion_id_trains_and_late_feedback_is_counted_as_too_old(project):
    settings = ["env.judge=null", "env.method=combine", "rollout.groups_per_step=1", "rollout.max_staleness=1"]
    with serving(project, *settings) as proxy:

        def give(completion, **fields):
            return proxy.http.post("feedback", json={"id": completion.id, **fields}).status_code

        first, second, late = (
            proxy.converse("first", "good"),
            proxy.create(user("second"), n=2),
            proxy.create(user("late")),
        )
        assert [give(first), give(first, score=7), give(first, scroe=1), give(first, score=1, index=1)] == [400] * 3 + [
            404
        ]
        assert give(first, score=1) == 200
        wait_for(lambda: proxy.status()["step"] == 1)
        assert (give(first, score=-1), give(second, hint="say cat", index=1)) == (404, 200)
        wait_for(lambda: proxy.status()["step"] == 2)
        assert give(late, score=1) == 200
        wait_for(lambda: proxy.status()["turns"]["filtered"])
    reasons = {each["task_id"]: (each["status"], each["reason"]) for each in project.episodes}
    assert reasons[f"{second.id}/1"] == ("trained", None) and reasons[late.id] == ("filtered", "too old")
    assert [step["staleness_max"] for step in project.lines("metrics.jsonl")] == [0, 1]


def test_feedback_adds_to_the_judges_verdict_and_takes_up_a_turn_that_it_passed_over(project):
    with serving(project, "env.method=combine", "rollout.groups_per_step=3") as proxy:
        given = {"good": {"hint": "say cat"}, "meh": {"score": -1}, "boom": {"score": 1}}
        for said, fields in given.items():
            first = proxy.converse(f"for {said}", said)
            proxy.settle()
            assert proxy.http.post("feedback", json={"id": first.id, **fields}).status_code == 200
        wait_for(lambda: proxy.status()["step"])
    trained = [each for each in project.episodes if each["status"] == "trained"]
    assert [(each["reward"], bool(each["turns"][0]["teacher_prompt_ids"])) for each in trained] == [
        (1, True),
        (-1, False),
        (1, False),
    ]
    project.assert_counts_add_up()


def test_a_batch_that_does_not_fit_memory_ends_nobodys_service(project, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    with serving(project, "rollout.groups_per_step=1") as proxy:
        with monkeypatch.context() as patch:
            patch.setattr(Learner, "backward", run_out)
            proxy.converse("a", "good")
            wait_for(lambda: proxy.status()["turns"]["failed"])
        proxy.converse("b", "good")
        wait_for(lambda: proxy.status()["step"])
    assert (endings(project)["a"], endings(project)["b"]) == (("failed", 1), ("trained", 1))


def test_a_pause_keeps_serving_and_loses_no_turn_within_the_bound(project):
    with serving(project, "env.max_queued_turns=6", "rollout.max_fruitless_groups=1") as proxy:
        assert proxy.http.post("training/pause").json()["paused"]
        for number in range(8):
            proxy.converse(f"question {number}", "good")
            status = proxy.settle()
        assert (status["step"], status["waiting_for"]["learner"], status["turns"]["filtered"]) == (0, 6, 2)
        proxy.http.post("training/resume")
        wait_for(lambda: proxy.status()["step"] == 3)
        assert not proxy.run.done  # though all scores were equal
    steps = project.lines("metrics.jsonl")
    assert steps[0]["filtered"] == {"the learner was behind": 2} and [step["reward_mean"] for step in steps] == [1] * 3
    assert len(project.lines("conversations.jsonl")) == 16
    project.assert_counts_add_up()


def test_clients_are_served_while_the_learner_works(project, monkeypatch):
    began, release, train = threading.Event(), threading.Event(), Learner.train
    monkeypatch.setattr(Learner, "train", lambda *given: (began.set(), release.wait(60), train(*given))[-1])
    with serving(project, "rollout.groups_per_step=1") as proxy:
        proxy.converse("a", "good")
        assert began.wait(60) and proxy.create(user("b"), timeout=20).system_fingerprint == "policy-0"
        release.set()
        wait_for(lambda: proxy.status()["step"])
        assert proxy.create(user("b")).system_fingerprint == "policy-1"


def test_abandoned_conversations_are_freed(project):
    with serving(project, "env.max_open_turns=2", "env.feedback_timeout=2") as proxy:
        replies = [proxy.say(user(str(number))) for number in range(5)]
        assert proxy.status()["waiting_for"]["feedback"] <= 2
        wait_for(lambda: proxy.status()["turns"]["filtered"] == 5)
        proxy.say(user("4"), assistant(replies[4]), user("good"))
        assert proxy.settle()["waiting_for"]["learner"] == 0


def test_64_clients_see_no_failure_across_20_swaps_and_every_turn_is_accounted_for(project):
    async def client(api, number, run):
        turns = 0
        while run.progress.policy_version < 21:
            messages, stream = [user(f"question {number} {turns}")], number % 2
            reply = await api.chat.completions.create(model="m", messages=messages, stream=bool(stream))
            if stream:
                text = "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
            else:
                text = reply.choices[0].message.content
            messages += [assistant(text), user(("good", "bad", "meh")[number % 3])]
            await api.chat.completions.create(model="m", messages=messages)
            turns += 1
        return turns

    async def crowd(proxy):
        async with openai.AsyncOpenAI(base_url=proxy.url, api_key="none", max_retries=0) as api:
            return sum(await asyncio.gather(*(client(api, number, proxy.run) for number in range(64))))

    with serving(project, "learner.lr=1e-5") as proxy:
        conversations = asyncio.run(crowd(proxy))
        proxy.settle()
    scores = {line["id"]: line["score"] for line in project.lines("scores.jsonl")}
    assert len(scores) == conversations and project.summary["episodes"]["started"] == 2 * conversations
    assert scores == {each["task_id"]: each["reward"] for each in project.episodes if each["reward"] is not None}
    project.assert_counts_add_up()


def test_records_are_private_and_survive_a_restart_a_torn_line_and_a_rewind(project):
    with serving(project, "checkpoint.every=1") as proxy:
        for number in range(5):
            proxy.converse(f"question {number}", "good")
            proxy.settle()
        wait_for(lambda: proxy.status()["step"] == 2)
    log = project.run / "conversations.jsonl"
    before = log.read_text()
    log.write_text(before + '{"id": "torn')
    with serving(project, "checkpoint.every=1", resume=True) as proxy:
        proxy.converse("after", "good")
        wait_for(lambda: proxy.status()["step"] == 3)
    assert endings(project)["question 4"] == ("trained", 1) and project.summary["episodes"]["started"] == 12
    project.assert_counts_add_up()
    with serving(project, resume_from=1) as proxy:
        assert proxy.create(user("again")).system_fingerprint == "policy-1"
    project.assert_counts_add_up()
    assert log.read_text().startswith(before) and len(project.lines("conversations.jsonl")) == 13
    assert project.lines("conversations.jsonl")[1]["messages"] == [user("good")]
    for path in (project.run, log, project.run / "scores.jsonl", *(project.run / "episodes").iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_with_recording_off_no_text_or_token_is_kept(project):
    with serving(project, "env.record=false", "env.method=combine", "rollout.groups_per_step=1") as proxy:
        for said in ("bad", "boom"):
            proxy.converse("zebra", said)
        proxy.say(user("zebra"), extra_body={"session_id": "zebra"})
        wait_for(lambda: proxy.settle()["step"])
    for file in filter(lambda path: path.is_file(), project.run.rglob("*")):
        assert not any(word in file.read_bytes() for word in (b"zebra", b"say cat", b'"bad"')), file
    turns = [turn for each in project.episodes for turn in each["turns"]]
    assert len(turns) == 5 and not any(value for turn in turns for key, value in turn.items() if key.endswith("ids"))


def test_votes_and_hints():
    assert list(map(read_vote, [r"\boxed{-1} no, \boxed{ +1 }", r"\boxed{1} \boxed{7}", "1"])) == [1, None, None]
    assert (plurality([1, -1, 1, None]), plurality([1, -1, None]), plurality([None, -1])) == (1, 0, -1)
    answers = [
        r"\boxed{1} [HINT_START]an earlier and much longer block[HINT_END] [HINT_START] use the cat [HINT_END]",
        r"\boxed{-1} [HINT_START]the longest, but its vote is against[HINT_END]",
        r"\boxed{1} [HINT_START]too short[HINT_END]",
    ]
    assert (best_hint(answers), best_hint(answers[1:])) == ("use the cat", None)


def test_a_judge_at_a_url_votes_and_its_key_stays_out_of_the_records(project, monkeypatch):
    keys = set()

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
            keys.add(key := self.headers["Authorization"])
            text = r"\boxed{1} [HINT_START]say cat next time[HINT_END]" if "HINT" in asked else r"\boxed{-1}"
            body = {"error": {"message": key}} if "refuse" in asked else {"choices": [{"message": assistant(text)}]}
            self.send_response(401 if "refuse" in asked else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    monkeypatch.setenv("JUDGE_KEY", "sk-judge")
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"env.judge=http://127.0.0.1:{server.server_port}/v1"
        with serving(
            project, url, "env.judge_model=j", "env.judge_key_variable=JUDGE_KEY", "env.method=combine"
        ) as proxy:
            for said in ("no", "refuse"):
                proxy.converse(said, said)
                proxy.settle()
        server.shutdown()
    judged, failed = project.lines("scores.jsonl")
    assert (judged["score"], judged["votes"], judged["hint"]) == (-1, [-1] * 3, "say cat next time")
    assert failed["failed"] and failed["score"] is None and keys == {"Bearer sk-judge"}
    assert "401" in project.episodes[0]["reason"] and "sk-judge" not in str(project.episodes)


def test_the_local_judge_is_the_frozen_model_and_its_ramblings_are_failures(project, monkeypatch):
    answers, ask = [], LocalJudge.ask

    async def overheard(judge, messages):
        answers.append(await ask(judge, [user("the same question")]))
        return answers[-1]

    monkeypatch.setattr(LocalJudge, "ask", overheard)
    settings = ["env.judge=local", "env.judge_temperature=0", "env.judge_max_tokens=8", "learner.lr=0.1"]
    with serving(project, *settings, "rollout.groups_per_step=1") as proxy:
        proxy.converse("a", "good"), proxy.settle()
        proxy.http.post("feedback", json={"id": proxy.create(user("b")).id, "score": 1})
        wait_for(lambda: proxy.status()["step"])
        proxy.converse("c", "good")
        assert proxy.settle()["turns"]["failed"] == 2
    assert len(answers) == 6 and len(set(answers)) == 1


CLIENT = """
import openai

def judge(reply, **_):
    return 1 if reply[:1].isascii() and reply[:1].isalpha() else -1

def chat(url):
    api = openai.OpenAI(base_url=url, api_key="none")
    while True:
        asked = [{"role": "user", "content": "question"}]
        for choice in api.chat.completions.create(model="m", messages=asked, n=32, max_tokens=1).choices:
            if choice.message.content.strip():
                told = [*asked, choice.message, {"role": "user", "content": "so"}]
                api.chat.completions.create(model="m", messages=told, max_tokens=1)

def broken(url):
    1 / 0
"""


def test_one_command_learns_from_a_scripted_client(project, cli):
    configure(project, CLIENT)
    settings = ["env.client=judge.py:chat", "run.steps=25", "rollout.groups_per_step=32", "learner.lr=0.01"]
    result = cli("train", "config.yaml", *settings)
    rewards = [step["reward_mean"] for step in project.lines("metrics.jsonl")]
    assert result.exit_code == 0 and "serving at http://127.0.0.1:" in result.stderr
    assert sum(rewards[-5:]) / 5 > sum(rewards[:3]) / 3 + 0.5
    project.assert_counts_add_up()
    result = cli("train", "config.yaml", "env.client=judge.py:broken", "run.dir=other")
    assert result.exit_code == 1 and "ZeroDivisionError" in result.stderr
