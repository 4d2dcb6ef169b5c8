"""Fixtures for outside engines: a live server if an option names one, and otherwise one on loopback."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

SKYRL = Path(__file__).parents[1] / ".venv-skyrl" / "bin"


def pytest_addoption(parser):
    parser.addoption("--vllm-url", help="A live vLLM server for the contract suite.")
    parser.addoption("--tinker-url", help="A live Tinker server for it. Its key comes from TINKER_API_KEY.")
    parser.addoption("--live-model", help="The model that those servers run.")


@pytest.fixture
def fake_vllm(model_folder):
    from fake_vllm import FakeVllm

    servers = []

    def start(model=model_folder, **settings):
        servers.append(FakeVllm(model, **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture(scope="session")
def skyrl(model_folder, tmp_path_factory):
    """The URL of SkyRL's Tinker server, with its JAX back end and the tiny model."""
    folder = tmp_path_factory.mktemp("skyrl")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    sizes = {"max_lora_adapters": 64, "max_lora_rank": 8, "train_micro_batch_size": 8, "sample_max_num_sequences": 16}
    command = [SKYRL / "uv", "run", "--offline", "--no-project", "--python", SKYRL / "python", "-m", "skyrl.tinker.api"]
    command += ["--base-model", model_folder, "--backend", "jax", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--checkpoints-base", folder / "checkpoints", "--database-url", f"sqlite:///{folder}/tinker.db"]
    command += ["--backend-config", json.dumps(sizes)]
    variables = os.environ | {"PATH": f"{SKYRL}{os.pathsep}{os.environ['PATH']}", "JAX_PLATFORMS": "cpu"}
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log, start_new_session=True)
    try:
        while server.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/healthz"):
                break
            time.sleep(0.2)
        assert server.poll() is None, (folder / "server.log").read_text()[-3000:]
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture
def tinker_url(request, monkeypatch):
    if url := request.config.getoption("--tinker-url"):
        return url
    monkeypatch.setenv("TINKER_API_KEY", "tml-for-loopback")
    return request.getfixturevalue("skyrl")
