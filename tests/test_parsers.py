"""Whatever a client or a model sends, a parser answers or refuses, and raises nothing else."""

import asyncio
import json
import shlex
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlrollout
from rlrollout.envs.aws.policy import Refusal, check_flags, check_operation, find_command, split_command
from rlrollout.envs.dataset import _OneReply
from rlrollout.envs.openenv.session import Session
from rlrollout.model.tool_calls import read_calls
from rlrollout.proxy.requests import ApiError, ChatRequest
from rlrollout.types import Task

KEYS = st.sampled_from(
    ["type", "data", "text", "seed", "role", "content", "messages", "name", "arguments", "tool_calls"]
)
LEAVES = st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.sampled_from(["step", "reset", "user"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=10)
FRAMES = st.fixed_dictionaries({"type": st.sampled_from(["reset", "step", "state", 7]), "data": VALUES})
WORDS = st.sampled_from(
    ["aws", "s3api", "create-bucket", "--bucket", "--endpoint-url", "'", "\\", "\n", ";", "file://x"]
)


class Referee:
    async def task_for(self, request):
        return Task("task", "prompt")

    async def score(self, task, episode, play):
        episode.reward = 1.0
        return episode


@given(st.lists(st.binary(max_size=20) | (VALUES | FRAMES).map(json.dumps), max_size=6))
def test_every_frame_gets_an_answer_and_the_session_goes_on(frames):
    async def play():
        session = Session(Referee(), _OneReply(None), 3, False)
        for frame in frames:
            assert (await session.answer(frame))["type"] in ("observation", "state", "error")
        assert (await session.answer('{"type": "reset"}'))["type"] == "observation"

    asyncio.run(play())


@given(st.lists(WORDS | st.text(max_size=6), max_size=8).map(" ".join))
def test_a_command_that_passes_has_only_allowed_flags_and_no_file(reply):
    with suppress(Refusal):
        words = split_command(find_command(f"aws s3api create-bucket {reply}") or "")
        check_operation(words)
        check_flags(words, {"--bucket"})
        assert not any(word.startswith("--endpoint") or "file://" in word for word in words)


@given(st.text(st.characters(exclude_categories=["C", "Z"]) | st.just(" ")).filter(lambda value: len(value) > 2))
def test_a_quoted_value_arrives_as_it_was(value):
    assert split_command(shlex.join(["aws", "ssm", "put-parameter", "--value", f"={value}"]))[-1] == f"={value}"


@given(VALUES, st.sampled_from(["{}", "<tool_call>{}</tool_call>", "<tool_call>{}"]))
def test_tool_calls_and_chat_requests_of_any_shape(value, wrapping):
    calls = read_calls(wrapping.format(json.dumps(value)), [{"type": "function", "function": {"name": "user"}}])
    assert all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in calls or ())
    with suppress(ApiError):
        assert ChatRequest.read(json.dumps({"model": "m", "messages": [value]}).encode(), {}).plain_messages()


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 500 + "]" * 500,
        "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)),
    ],
    ids=["deep", "aliases"],
)
def test_a_config_past_the_limits_is_refused(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(rlrollout.InputError, match="100,000 values, 32 deep"):
        rlrollout.load_config(tmp_path / "config.yaml")
