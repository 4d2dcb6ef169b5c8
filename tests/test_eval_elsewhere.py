"""`eval` on an endpoint, and on saved episodes."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import rlrollout

TOOL_ENV = '''
class Env:
    def reset(self, seed):
        self.total = 0
        return "Add 2, twice."

    def add(self, amount: int) -> str:
        """Adds to the total."""
        self.total += amount
        return f"total {self.total}"

    def get_reward(self):
        return float(self.total == 4)
'''


def test_an_endpoint_scores_as_its_model_does_and_trains_on_nothing(cli, project, model_folder):
    project.reward("def score(completions): return [len(text) / 20 for text in completions]")
    served = {"run": {"dir": "served"}, "model": {"name": str(model_folder)}, "env": {"kind": "proxy", "port": 0}}
    with rlrollout.Run(served) as proxy:
        while not proxy.start().progress.url:
            assert not proxy.done
            threading.Event().wait(0.02)
        url = proxy.progress.url
        result = json.loads(cli("eval", "config.yaml", "--endpoint", url, "--against", "config.yaml", "--json").stdout)
        assert not any(proxy.progress.serving()["waiting_for"].values())
    assert result["reward_mean"] == result["against"]["reward_mean"] > 0 and result["target"].endswith(url)
    gone = cli("eval", "config.yaml", "--endpoint", url, "--endpoint-model", "m")
    assert gone.exit_code == 1 and "cannot be used" in gone.stderr


def test_an_endpoint_calls_tools_and_gets_only_its_own_key(project, monkeypatch):
    class Adder(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((self.headers["Authorization"], request))
            call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"amount": 2}'}}
            over = request["messages"][-1]["content"] == "total 4"
            message = {"role": "assistant", "content": "done"} if over else {"role": "assistant", "tool_calls": [call]}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode())

    seen = []
    project.environment(TOOL_ENV)
    monkeypatch.setenv("OPENAI_API_KEY", "not for this server")
    with ThreadingHTTPServer(("127.0.0.1", 0), Adder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        result = rlrollout.evaluate(project.config, ["eval.tasks=1"], endpoint=url, endpoint_model="m")
        server.shutdown()
    assert result["success_rate"] == 1 and {key for key, _ in seen} == {"Bearer none"}
    assert seen[-1][1]["messages"][-1]["tool_call_id"] == "c1" and seen[0][1]["tools"][0]["function"]["name"] == "add"


@pytest.mark.parametrize("which", ["held-out", "training"])
def test_saved_episodes_are_scored_again_with_their_columns(cli, project, which):
    rlrollout.train(project.config)
    same = rlrollout.evaluate(project.run, rescore=which)
    assert same["reward_mean"] == same["saved"]["reward_mean"] > 0
    (project.folder / "new.py").write_text(
        "def matched(prompts, answer): return [float(p == f'question {a}') for p, a in zip(prompts, answer)]"
    )
    result = json.loads(cli("eval", project.run, "--rescore", which, "env.reward=new.py:matched", "--json").stdout)
    assert result["success_rate"] == 1 and result["saved"] == same["saved"]
    assert result["episodes"] == (10 if which == "held-out" else len(project.episodes))


def test_rescoring_keeps_what_the_environment_gave_and_refuses_moved_tasks(cli, project):
    rlrollout.train(project.config)
    lines = (project.folder / "tasks.jsonl").read_text()
    (project.folder / "tasks.jsonl").write_text("\n" + lines)
    assert cli("eval", project.run, "--rescore", "training").exit_code == 2
    project.environment("""
    import random
    class Env:
        def reset(self): return "go"
        def step(self, action): return "end", 1 + random.random(), True
    """)
    rlrollout.train(project.config, ["run.dir=b"])
    (project.folder / "new.py").write_text("def half(completions): return [0.5] * len(completions)")
    result = rlrollout.evaluate("b", ["env.reward=new.py:half"], rescore="held-out")
    assert result["reward_mean"] == pytest.approx(result["saved"]["reward_mean"] + 0.5) and result["success_rate"] == 1
