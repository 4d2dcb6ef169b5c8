"""Servers that drop, garble and delay their answers."""

import json
import random
import socket
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest
from scripted import play
from websockets.sync.server import serve

FAULTS = {
    "drop": (lambda client: client.socket.shutdown(socket.SHUT_RDWR), "closed the connection"),
    "error": (lambda client: client.send('{"type": "error", "data": {"code": "EXECUTION_ERROR"}}'), "EXECUTION_ERROR"),
    "text": (lambda client: client.send("<html>"), "malformed frame"),
    "list": (lambda client: client.send("[]"), "malformed frame"),
    "deep": (lambda client: client.send("[" * 100_000), "malformed frame"),
    "shape": (
        lambda client: client.send('{"type": "observation", "data": {"reward": "high"}}'),
        "malformed observation",
    ),
    "nan": (lambda client: answer(client, float("nan")), "malformed frame"),
    "huge": (lambda client: client.send("x" * (17 << 20)), "more than 16 MiB"),
    "late": (lambda client: time.sleep(1.5) or answer(client, -5), "env.step_timeout"),
}


def answer(client, reward, done=True):
    client.send(
        json.dumps({"type": "observation", "data": {"observation": {"text": "hi"}, "reward": reward, "done": done}})
    )


@contextmanager
def server(project, choose_fault, tls=None):
    """Yields the types of the frames that it got."""
    received = []

    def handle(client):
        for message in client:
            frame = json.loads(message)
            received.append(frame["type"])
            if frame["type"] == "reset":
                answer(client, None, done=False)
            elif fault := choose_fault(frame["data"]["text"]):
                FAULTS[fault][0](client)
            else:
                answer(client, 0.1 + random.random(), done=random.random() < 0.5)

    with serve(handle, "127.0.0.1", 0, ssl=tls) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        url = f"{'https' if tls else 'ws'}://127.0.0.1:{listening.socket.getsockname()[1]}"
        project.use(f"url: '{url}', action_field: text, observation_field: text, pool_size: 4, step_timeout: 1")
        yield received


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_answer_fails_one_episode_and_no_step_is_sent_twice(project, fault):
    replies = iter([fault, *["fine"] * 100])
    with server(project, lambda text: text if text in FAULTS else None) as received:
        episodes, _ = play(project, lambda _: next(replies), groups=3)
    (failed,) = (episode for episode in episodes if episode.reward is None)
    assert FAULTS[fault][1] in failed.reason and all(each.reward > 0 for each in episodes if each is not failed)
    assert set(received) == {"reset", "step"} and received.count("step") == sum(len(each.turns) for each in episodes)


def test_training_finishes_with_one_step_in_twenty_lost(cli, project):
    chance = random.Random(0)
    with server(project, lambda _: chance.choice(["drop", "error", "text"]) if chance.random() < 0.05 else None):
        assert cli("train", "config.yaml", "run.steps=20").exit_code == 0
    assert project.summary["episodes"]["failed"] > 5 and all(each["reward"] != 0 for each in project.episodes)
    project.assert_counts_add_up()


def test_a_server_behind_tls(project, monkeypatch):
    subprocess.run(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-keyout",
            "key.pem",
            "-out",
            "cert.pem",
            "-subj",
            "/CN=test",
            "-addext",
            "subjectAltName=IP:127.0.0.1",
        ],
        check=True,
        capture_output=True,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert.pem", "key.pem")
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    with server(project, lambda _: None, tls):
        assert all(episode.reward for episode in play(project, ["a"])[0])


@pytest.mark.parametrize("listening", [False, True])
def test_a_dead_or_silent_server_exits_1_before_the_model_loads(cli, project, listening):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        project.use(f"url: 'http://127.0.0.1:{port.getsockname()[1]}', reconnect_timeout: 0.5")
        result = cli("train", "config.yaml")
    assert result.exit_code == 1 and "Cannot reach http://127.0.0.1" in result.stderr and "loading" not in result.stderr
