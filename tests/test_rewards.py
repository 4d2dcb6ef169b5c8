import asyncio
import textwrap
from types import SimpleNamespace

import psutil
import pytest
import tiny

from rlrollout.config.environments import DatasetConfig, RewardConfig
from rlrollout.envs.rewards.builtin import BuiltinReward
from rlrollout.envs.rewards.scorer import Scorer
from rlrollout.envs.rewards.token_match import TokenMatch
from rlrollout.errors import InputError
from rlrollout.types import Episode, Task, Turn


@pytest.mark.parametrize(
    ("name", "args", "reply", "answer", "expected"),
    [
        ("exact_match", {}, " Paris\n", "Paris", 1),
        ("exact_match", {}, "paris", "Paris", 0),
        ("exact_match", {"ignore_case": True}, "paris", ["Rome", "Paris"], 1),
        ("exact_match", {}, "7", "007", 0),
        ("exact_match", {}, "0", 0, 1),
        ("exact_match", {}, "", "", None),
        ("number", {}, "3 and 4 make $1,200.50.", "1200.5", 1),
        ("number", {}, "It is 120", 12, 0),
        ("number", {}, "It is -12", 12, 0),
        ("number", {}, "20-12", 12, 1),
        ("number", {}, "so 1/2", "0.5", 1),
        ("number", {}, "0.00001", 1e-5, 1),
        ("number", {}, "1000000001", 1000000000, 0),
        ("number", {}, "9" * 5000, 9, 0),
        ("number", {"tolerance": 0.01}, "3.14", "2 + 1 is 3 #### 3.1416", 1),
        ("number", {}, "none", "1", 0),
        ("regex", {"pattern": r"^\d+$"}, "12\n", None, 1),
        ("regex", {"pattern": r"^\d+$"}, "a12", None, 0),
        ("regex", {"pattern": r"<a>(?P<answer>.*?)</a>"}, "<a>1</a> no, <a>2</a>", "2", 1),
        ("regex", {"pattern": r"<a>(?P<answer>.*?)</a>"}, "<a>1</a>", "2", 0),
        ("json_fields", {}, '```json\n{"b": 2, "a": "x"}\n```', '{"a": "x", "b": 2}', 1),
        ("json_fields", {}, '{"a": "x", "b": "2"}', {"a": "x", "b": 2}, 0.5),
        ("json_fields", {}, '{"a": 1, "more": 1}', {"a": 1}, 0.5),
        ("json_fields", {}, '{"a": true}', {"a": 1}, 0),
        ("json_fields", {}, '{"a": ', {"a": 1}, 0),
        ("similarity", {}, "abcd", "abxy", 0.5),
    ],
    ids=lambda value: str(value)[:20],
)
def test_built_ins(name, args, reply, answer, expected):
    reward = BuiltinReward(RewardConfig(name=name, args=args))
    assert reward(completions=[reply, [{"role": "assistant", "content": reply}]], answer=[answer] * 2) == [expected] * 2


def test_token_match_finds_whole_words_and_numbers_in_one_batch():
    cases = [
        ("12", "12", 1),
        ("the answer is 12.", 12, 1),
        ("(12), and", "12", 1),
        ("120 or 12", "12", 1),
        *((reply, "12", 0) for reply in ("120", "312", "12.5", "0.12", "12,000", "-12", "1 2", "1", "", "x<|end|>12")),
        ("the cat<|end|>", "cat", 1),
        ("cat", ["dog", "cat"], 1),
        ("cats", "cat", 0),
        ("bobcat", "cat", 0),
        ("anything", None, None),
    ]
    tokenizer = tiny.make_tokenizer()
    replies, answers, expected = zip(*cases, strict=True)
    match = TokenMatch(tokenizer, frozenset([tiny.END]))
    assert match([tokenizer.encode(reply) for reply in replies], list(answers)) == list(expected)


@pytest.fixture
def score(tmp_path):
    def run(source, replies, reward=("f",), prompt="p", **settings):
        (tmp_path / "r.py").write_text(textwrap.dedent(source))
        named = [{"name": each} if isinstance(each, str) else each for each in reward]
        rewards = [each | {"name": f"{tmp_path}/r.py:f"} if each["name"] == "f" else each for each in named]
        task = Task("t", prompt, None, {"answer": "b", "level": 3})
        episodes = [Episode("t", 0, 0, [Turn("", reply, [1], [5, 6], [], [])]) for reply in replies]

        async def scenario():
            scorer = Scorer(DatasetConfig(path="t", reward=rewards, **settings), SimpleNamespace(global_step=4))
            try:
                await scorer.check([task])
                await scorer.score(task, episodes, [None] * len(episodes))
            finally:
                await scorer.close()

        asyncio.run(scenario())
        return episodes

    return run


@pytest.mark.parametrize("prefix", ["", "async "])
def test_functions_get_what_trl_gives_them(score, prefix):
    source = f"""
    {prefix}def f(prompts, completions, completion_ids, level, trainer_state, log_metric, log_extra, **kwargs):
        assert (prompts, completions, completion_ids) == (["p"] * 2, ["a", "b"], [[5, 6]] * 2)
        assert kwargs["answer"] == ["b", "b"]
        print("printing is harmless")
        log_metric("seen", 2)
        log_extra("upper", ["A", "B"])
        return [level[0], trainer_state.global_step]
    """
    episodes = score(source, ["a", "b"])
    assert [(each.reward, each.extra["upper"], each.metrics["logged/seen"]) for each in episodes] == [
        (3, "A", 2),
        (4, "B", 2),
    ]


def test_chat_prompts_give_message_lists(score):
    source = "def f(prompts, completions): return [c == [{'role': 'assistant', 'content': 'a'}] for c in completions]"
    assert score(source, ["a"], prompt=[{"role": "user", "content": "p"}])[0].reward == 1


def test_weights_add_up_and_success_is_judged_on_one_reward(score):
    source = "def f(completions, value): return [value if c == 'a' else None for c in completions]"
    rewards = ["exact_match", {"name": "f", "weight": 5, "args": {"value": 1}}]
    assert [(each.reward, each.success) for each in score(source, "ab", rewards)] == [(5, False), (1, True)]
    assert [each.success for each in score(source, "ab", rewards, success_reward="f")] == [True, False]


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("None", "gave None"),
        ("float('nan')", "gave nan"),
        ("float('inf')", "gave inf"),
        ("1 / 0", "ZeroDivisionError: division by zero (r.py line 2)"),
        ("'1'", "a number or None"),
        ("os._exit(7)", "ended with code 7"),
        ("sum(itertools.count())", "env.reward_timeout"),
    ],
)
def test_a_reply_that_cannot_be_scored_fails_alone_and_leaves_no_process(score, expression, reason):
    source = (
        f"import itertools, os\ndef f(completions): return [({expression}) if c == 'b' else 1 for c in completions]"
    )
    before = set(psutil.Process().children())
    first, second, third = score(source, "abc", reward_timeout=1)
    assert (first.reward, second.reward, third.reward, second.status) == (1, None, 1, "failed")
    assert reason in second.reason
    assert set(psutil.Process().children()) <= before


def test_a_grader_may_use_signal_timeouts(score):
    source = """
    import signal
    def f(completions):
        try:
            signal.signal(signal.SIGALRM, lambda *_: None)
        except ValueError:
            return [0]
        return [1]
    """
    assert score(source, "a")[0].reward == 1


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "def f(completions, anwser): pass",
            "takes 'anwser', which is not a column of the tasks. Did you mean 'answer'",
        ),
        ("import nothing_at_all", r"No module named 'nothing_at_all' \(r.py line 1\)"),
        ("def f(:", "SyntaxError.*line 1"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_at_once(score, source, expected):
    with pytest.raises(InputError, match=expected):
        score(source, "a")


def test_an_answer_that_a_built_in_cannot_read_is_refused_at_once(score):
    with pytest.raises(InputError, match="t: the answer 'b' is not one number"):
        score("", "a", ["number"])
