"""`rlrollout serve-env`, against OpenEnv's own client and ours."""

import asyncio
import json
import os
import signal
import socket
import threading
import time
import urllib.request

import psutil
import pytest
import uvloop
from openenv.core.generic_client import GenericEnvClient
from scripted import play
from test_tool_calls import FORMATS, GET_REWARD, SHOP
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect as sync_connect

import rlrollout
from rlrollout.types import HELD_OUT_SEEDS

ECHO = """
import contextlib, io, random, time
class Env:
    def reset(self, seed, tier=None):
        self.steps = 0
        return f"seed {seed}"
    def step(self, reply):
        self.steps += 1
        with contextlib.redirect_stderr(io.StringIO()):  # as one that runs code may
            time.sleep({"slow": 2, "hang": 600}.get(reply, 0.002))
        return reply.upper(), 0.5 if reply == "right" else random.random() / 10, self.steps == 2
"""


def sessions(url):
    with urllib.request.urlopen(f"{url}/health") as response:
        return json.load(response)["active_sessions"]


def test_openenvs_client_plays_an_episode_and_outlasts_its_ping_timeout(project, serve):
    project.environment(ECHO)
    url = serve().url

    async def scenario():
        async with GenericEnvClient(url, websocket_ping_interval_s=0.2, websocket_ping_timeout_s=0.2) as client:
            with pytest.raises(RuntimeError, match="reset first"):
                await client.step({"text": "early"})
            assert (await client.reset(seed=7, episode_id="e")).observation["text"] == "seed 7"
            with pytest.raises(RuntimeError, match="VALIDATION_ERROR"):
                await client.step({"txt": "a"})
            first, last = [await client.step({"text": text}) for text in ("slow", "right")]
            assert (first.observation["text"], first.done, last.reward, last.done) == ("SLOW", False, 0.5, True)
            assert last.observation["task_achieved"] is False
            assert await client.state() == {"episode_id": "e", "step_count": 2}
            with pytest.raises(RuntimeError, match="reset first"):
                await client.step({"text": "late"})

    asyncio.run(scenario())


def test_a_dataset_is_served_with_its_split_and_its_rewards(project, serve):
    url = serve("env.reward=number").url

    async def scenario():
        async with GenericEnvClient(url) as client:
            prompts = []
            for seed in [*range(50), *range(HELD_OUT_SEEDS, HELD_OUT_SEEDS + 10)]:
                prompts.append((await client.reset(seed=seed)).observation["text"])
                result = await client.step({"text": prompts[-1] if seed % 2 else "no"})
                assert (result.reward, result.done, result.observation["task_achieved"]) == (seed % 2, True, seed % 2)
            assert len(set(prompts[:50])) == 40 and not set(prompts[:50]) & set(prompts[50:])

    asyncio.run(scenario())


def test_tools_are_served_both_ways(project, serve):
    project.environment(SHOP + GET_REWARD)
    url = serve().url

    async def scenario():
        async with GenericEnvClient(url) as client:
            await client.reset()
            tools = (await client.step({"type": "list_tools"})).observation["tools"]
            assert [tool["name"] for tool in tools] == ["buy", "look"]
            call = {"type": "call_tool", "tool_name": "buy", "arguments": {"item": "pen", "count": 2}}
            assert (await client.step(call)).observation["result"]["content"][0]["text"] == "you have 2"
            assert (await client.step({"text": "Done."})).reward == 1

    asyncio.run(scenario())
    for turns in (1, 2):
        project.environment(SHOP + GET_REWARD)
        (local, *_), _ = play(project, [FORMATS["none"][1], "Done."], f"rollout.max_turns={turns}")
        project.use(f"url: '{url}', pool_size: 4")
        (remote, *_), _ = play(project, [FORMATS["none"][1], "Done."], f"rollout.max_turns={turns}")
        assert remote.turns[-1].prompt_ids == local.turns[-1].prompt_ids
        assert (remote.reward, remote.success, remote.limit) == (1, True, local.limit)


def test_bad_frames_a_full_server_and_dropped_clients_cost_no_place(project, serve):
    project.environment(ECHO, "pool_size: 2")
    url = serve("rollout.max_turns=1").url
    address = url.replace("http", "ws") + "/ws"

    async def ask(client, frame):
        await client.send(frame if isinstance(frame, str) else json.dumps(frame))
        return json.loads(await client.recv())["data"]

    async def all_free():
        while await asyncio.to_thread(sessions, url):  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def scenario():
        async with connect(address) as first, connect(address) as second, connect(address) as third:
            assert json.loads(await third.recv())["data"]["code"] == "CAPACITY_REACHED"
            for frame, code in (
                ("{", "INVALID_JSON"),
                ("[" * 9999, "INVALID_JSON"),
                ("[]", "VALIDATION_ERROR"),
                ({"type": "ping"}, "UNKNOWN_TYPE"),
                ({"type": "reset", "data": {"seed": "x"}}, "VALIDATION_ERROR"),
            ):
                assert (await ask(first, frame))["code"] == code
            await ask(first, {"type": "reset"})
            cut = await ask(first, {"type": "step", "data": {"text": "a"}})
            assert cut["done"] and cut["observation"]["truncated"]
            with pytest.raises(ConnectionClosed):
                await ask(second, "x" * (17 << 20))
        for _ in range(100):
            await all_free()
            client = await connect(address)
            assert "observation" in await ask(client, {"type": "reset"})
            await client.send(json.dumps({"type": "step", "data": {"text": "hang"}}))
            client.transport.abort()
        with pytest.raises(InvalidStatus, match="403"):
            await connect(address, origin="https://page.example")
        await all_free()

    uvloop.run(asyncio.wait_for(scenario(), 50))
    assert sessions(url) == 0


def test_another_address_needs_a_token_which_is_checked_and_never_saved(cli, project, serve, monkeypatch):
    project.environment(ECHO)
    result = cli("serve-env", "config.yaml", "--host", "0.0.0.0")
    assert result.exit_code == 2 and "RLROLLOUT_ENV_TOKEN" in result.stderr
    monkeypatch.setenv("RLROLLOUT_ENV_TOKEN", "s3cret-value")
    project.use(f"url: '{serve().url}'")
    for fields in ([], ["env.action_field=text", "env.observation_field=text"]):
        result = cli("train", "config.yaml", *fields)
        assert result.exit_code == 2 and "HTTP 401" in result.stderr
    assert cli("train", "config.yaml", "env.token_variable=RLROLLOUT_ENV_TOKEN").exit_code == 0
    assert not any(b"s3cret-value" in path.read_bytes() for path in project.run.rglob("*") if path.is_file())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_or_port_outlives_the_server(cli, project, serve, number):
    project.environment(ECHO)
    server = serve()
    port = int(server.url.rpartition(":")[2])
    assert "Cannot listen" in cli("serve-env", "config.yaml", "--port", port).stderr
    clients = [sync_connect(server.url.replace("http", "ws") + "/ws").__enter__() for _ in range(4)]
    for client in clients:
        client.send('{"type": "reset"}')
        client.recv()
    clients[0].send('{"type": "step", "data": {"text": "hang"}}')
    children = psutil.Process(server.pid).children(recursive=True)
    os.kill(server.pid, number)
    assert server.wait(10) == (143 if number == signal.SIGTERM else -9) and len(children) >= 5
    deadline = time.monotonic() + 10
    while any(child.is_running() and child.status() != "zombie" for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize("fault", ["time.sleep(600)", "sum(range(10**15))", "1 / 0", "__import__('os')._exit(1)"])
@pytest.mark.parametrize("prefix", ["def", "async def"])
def test_a_served_environments_fault_costs_one_episode(project, serve, fault, prefix):
    project.environment(
        ECHO.replace("def", prefix).replace("self.steps += 1", f"self.steps += {fault} if reply == 'bad' else 1")
    )
    project.use(f"url: '{serve('env.step_timeout=0.5', 'env.pool_size=4').url}', pool_size: 4")
    replies = iter(["bad", *["right"] * 30])
    episodes, _ = play(project, lambda _: next(replies), groups=3)
    assert sorted(str(episode.reward) for episode in episodes) == ["1.0"] * 11 + ["None"]


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_killed_server_is_waited_for_until_a_deadline(project, serve, comes_back):
    project.environment(ECHO)
    (project.folder / "served.yaml").write_text(project.config.read_text())
    server = serve(config="served.yaml")
    project.use(f"url: '{server.url}', reconnect_timeout: {30 if comes_back else 1}")

    def kill(version):
        if version == 3:
            server.kill()
            server.wait()
            if comes_back:
                port = server.url.rpartition(":")[2]
                threading.Thread(target=serve, kwargs={"config": "served.yaml", "port": port}).start()

    with rlrollout.Run(project.config, ["run.steps=10", "rollout.max_staleness=2"]) as run:
        run.on_weight_sync(kill)
        if comes_back:
            assert run.wait(90)["step"] == 10
        else:
            with pytest.raises(rlrollout.RunError, match="No environment server has served an episode for 1 s"):
                run.wait(60)
    assert all(each["reward"] != 0 for each in project.episodes) and list(project.run.glob("checkpoints/step-*"))
    project.assert_counts_add_up()


def test_an_eval_plays_each_of_a_servers_held_out_tasks_once(project, serve):
    url = serve("env.reward=number").url
    project.use(f"kind: openenv, url: '{url}'")
    assert rlrollout.evaluate(project.config, ["eval.tasks=64"])["tasks"] == 10


def test_a_reward_that_needs_token_ids_fails_and_never_scores_zero(project, serve):
    project.reward("def score(completion_ids): return [len(ids) for ids in completion_ids]")
    project.use(f"kind: openenv, url: '{serve().url}'")
    (episode, *_), _ = play(project, ["a"])
    assert episode.reward is None and "NoneType" in episode.reason
