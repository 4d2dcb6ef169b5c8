import os
import re
import subprocess
import sys
import textwrap
from importlib.metadata import entry_points
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ |= {"OMP_NUM_THREADS": "1", "GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}

import pytest
import tiny
import torch
from engines import fake_vllm, pytest_addoption, skyrl, tinker_url  # noqa: F401
from hypothesis import settings
from typer.testing import CliRunner

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

LOW_IDS_REWARD = """
def score(completion_ids, **columns):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]
"""


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def executable():
    return str(Path(sys.executable).with_name("rlrollout"))


@pytest.fixture(scope="session")
def cli():
    app = entry_points(group="console_scripts")["rlrollout"].load()
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


class Project:
    def __init__(self, folder, model):
        self.folder, self.config, self.run = folder, folder / "config.yaml", folder / "runs" / "a"
        rows = [{"prompt": f"question {number}", "answer": str(number)} for number in range(50)]
        tiny.write_lines(folder / "tasks.jsonl", rows)
        self.reward(LOW_IDS_REWARD)
        self.config.write_text(
            "run: {dir: runs/a, steps: 3}\n"
            f"model: {{name: {model}, dtype: float32, device: cpu}}\n"
            "env: {kind: dataset, path: tasks.jsonl, reward: 'reward.py:score'}\n"
            "rollout: {group_size: 4, groups_per_step: 2, max_new_tokens: 6}\n"
            "eval: {tasks: 10}\n"
        )

    def reward(self, source):
        (self.folder / "reward.py").write_text(textwrap.dedent(source))

    def environment(self, source, settings=""):
        """Makes it a project of `env.kind: python`, with the class Env."""
        (self.folder / "env.py").write_text(textwrap.dedent(source))
        self.use(f"kind: python, target: 'env.py:Env', {settings}")

    def use(self, settings):
        self.config.write_text(re.sub(r"env: .*", lambda _: f"env: {{{settings}}}", self.config.read_text()))

    def lines(self, name):
        return tiny.read_lines(self.run / name)

    @property
    def summary(self):
        return self.lines("summary.json")[0]

    @property
    def episodes(self):
        return tiny.read_episodes(self.run)

    def assert_counts_add_up(self):
        counts = self.summary["episodes"]
        statuses = [episode["status"] for episode in self.episodes]
        assert counts == {"started": len(statuses)} | {
            status: statuses.count(status) for status in ("trained", "filtered", "failed", "pending")
        }


@pytest.fixture
def serve(executable):
    """Starts `serve-env` in the working folder, and returns its process, with a `url`."""
    servers = []

    def start(*overrides, config="config.yaml", port=0):
        command = [executable, "serve-env", config, "--port", str(port), *overrides]
        servers.append(server := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        server.url = server.stdout.readline().split()[-1]
        return server

    yield start
    for server in servers:
        server.terminate()
        server.communicate()


@pytest.fixture
def project(tmp_path, model_folder, monkeypatch):
    """A small project in the working folder. Its reward favours low token ids, which a tiny model can learn."""
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, model_folder)


@pytest.fixture(params=[1, 2, 5])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)
