"""Our pool and trainer against OpenEnv's own server."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from scripted import play

from rlrollout import EnvPool, InputError


@contextmanager
def openenv_server(ping_timeout):
    command = [sys.executable, Path(__file__).with_name("openenv_apps.py"), str(ping_timeout)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def url():
    with openenv_server(20) as address:
        yield address


def test_a_run_finds_the_fields_and_fits_the_pool_to_the_server(cli, project, url):
    project.use(f"kind: openenv, url: '{url}/small'")
    result = cli("train", "config.yaml")
    assert result.exit_code == 0 and "The servers hold 5 sessions" in result.stderr
    first, second = project.episodes[0]["turns"]
    assert first["prompt"] == project.episodes[0]["task_id"] and second["prompt"].startswith('{"words":')
    project.assert_counts_add_up()


@pytest.mark.parametrize(
    ("path", "reply", "shown"),
    [
        ("guess", "42", '{"number":42}'),
        ("guess", "many", "Invalid action: number: Input should be a valid integer"),
        ("move", 'Go {"x": 1, "y": 2}!', '{"x":1,"y":2}'),
        ("move", '{"x": 1}', "Invalid action: y: Field required"),
        ("move", "left", "Invalid action: reply with one JSON object"),
    ],
)
def test_actions_that_are_not_text(project, url, path, reply, shown):
    project.use(f"url: '{url}/{path}', pool_size: 4")
    (episode, *_), _ = play(project, [reply])
    assert shown in episode.turns[1].prompt and episode.reward is not None


def test_a_tool_environment(project, url):
    project.use(f"url: '{url}/shop', pool_size: 4, system: Add them.")
    calls = [f'<tool_call>{{"name": "add", "arguments": {{"a": 2, "b": {b}}}}}</tool_call>' for b in ('"x"', 40)]
    (episode, *_), policy = play(project, [*calls, "42"])
    assert "Adds two numbers." in policy.chat.tokenizer.decode(episode.turns[0].prompt_ids)
    assert episode.turns[1].prompt.startswith("Error: ") and episode.turns[2].prompt == "42"
    assert (episode.reward, episode.success, episode.truncated) == (1, True, False)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("/say', action_field: word", "Did you mean 'words'?"),
        ("/say', observation_field: scren", "Did you mean 'screen'?"),
        ("/say', action_field: text, observation_field: screen", "refuses an action of only 'text'"),
        ("/say', action_field: words, observation_field: text", "the server sends no 'text'"),
        ("/say', tiers: [3], tier_field: level", "asked for level=3 and gave 2"),
        ("/small', pool_size: 6", "hold 5 sessions at most"),
        ("/nothing'", "HTTP 404"),
    ],
)
def test_a_config_that_does_not_fit_the_server_exits_2(cli, project, url, settings, words):
    project.use(f"url: '{url}{settings}")
    result = cli("train", "config.yaml")
    assert result.exit_code == 2 and words in result.stderr


def test_a_server_that_may_ignore_tiers_gets_a_warning(cli, project, url):
    project.use(f"url: '{url}/say', tiers: [1, 2]")
    assert "does not echo 'tier'" in cli("train", "config.yaml", "run.steps=1").stderr


def test_long_generations_and_steps_outlast_the_ping_timeout(project):
    with openenv_server(0.2) as address:
        project.use(f"url: '{address}/say', pool_size: 4")
        episodes, _ = play(project, ["slow"], "rollout.max_turns=1", seconds=2)
    assert all(episode.reward is not None for episode in episodes)


def test_the_python_api_runs_groups_and_one_failure_spares_the_rest(url):
    async def rollout(member):
        if member.number == 0:
            raise ValueError("my own bug")
        while not member.done:
            await member.step("boom" if member.number == 1 else "right")
        return member.messages

    async def scenario():
        async with EnvPool(f"{url}/say", size=4, tiers=[1, 2], tier_field="level") as pool:
            for _ in range(3):
                task = pool.next_task()
                members = await pool.run_group(await pool.reset_group(task), rollout)
                pool.record_result(task, members)
            with pytest.raises(InputError, match="too small"):
                await pool.reset_group(task, size=5)
            return task, members, pool.curriculum.stats()

    task, members, stats = asyncio.run(scenario())
    assert [member.reward for member in members] == [None, None, 1, 1] and stats["tier"] == "2"
    assert "my own bug" in members[0].error and "env failed" in members[1].error
    assert members[2].value == members[3].value == [{"role": "user", "content": task.id}]


def test_a_pool_spreads_over_servers_opens_all_or_nothing_and_waits_for_places(url):
    urls = [f"{url}/small", url.replace("http", "ws") + "/other/ws"]

    async def scenario():
        with pytest.raises(InputError, match="hold 9 sessions"):
            await EnvPool(urls, size=10).__aenter__()
        async with EnvPool(urls, size=9, reconnect_timeout=10):
            second = EnvPool(urls[1], size=2)
            waiting = asyncio.create_task(second.__aenter__())
            await asyncio.sleep(0.5)
            assert not waiting.done()
        await waiting
        await second.__aexit__()

    asyncio.run(scenario())
