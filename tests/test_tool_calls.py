import pytest
import tiny
from scripted import play, transcript

from rlrollout.errors import InputError
from rlrollout.model.tool_calls import read_calls

SHOP = """
class Env:
    def reset(self, **row):
        self.reward, self.bought = 0.0, []
        return "Buy two pens."

    def buy(self, item: str, count: int = 1) -> str:
        \"""Buys something.

        Args:
            item: What to buy.
            count: How many.
        \"""
        if item != "pen":
            raise ValueError("not in stock")
        self.bought += [item] * count
        self.reward = float(len(self.bought) == 2)
        return f"you have {len(self.bought)}"

    async def look(self):
        return {"pen": 3}

    def _hidden(self):
        pass
"""
GET_REWARD = "\n    def get_reward(self):\n        return self.reward\n"


def template(call):
    return (
        "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}{% for m in messages %}"
        "<|start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        + call
        + "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


FORMATS = {
    "none": (tiny.TEMPLATE, '<tool_call>{"name": "buy", "arguments": {"item": "pen", "count": 2}}</tool_call>'),
    "tagged": (
        template("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
        '<tool_call>\n{"name": "buy", "arguments": {"item": "pen", "count": 2}}\n</tool_call>',
    ),
    "bare": (
        template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        '{"name": "buy", "parameters": {"item": "pen", "count": 2}}',
    ),
    "listed": (
        template("<|other|>[{{ f | tojson }}]"),
        '<|other|>[{"name": "buy", "arguments": {"item": "pen", "count": 2}}]',
    ),
    "xml": (
        template(
            "<function={{ f.name }}>{% for k, v in f.arguments.items() %}"
            "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function>"
        ),
        "<function=buy><parameter=item>pen</parameter><parameter=count>2</parameter></function>",
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_methods_are_tools_in_the_models_own_format(project, name):
    chat_template, call = FORMATS[name]
    project.environment(SHOP + GET_REWARD)
    model = tiny.save_model(project.folder / "model", template=chat_template)
    (episode, *_), policy = play(project, [call, "Done."], f"model.name={model}")
    text = transcript(episode, policy)
    assert (episode.reward, episode.success, episode.truncated, len(episode.turns)) == (1, True, False, 2)
    assert "What to buy." in text and '"look"' in text and "_hidden" not in text and "get_reward" not in text
    assert (
        "user\n<tool_response>you have 2</tool_response>" if name == "none" else "<|start|>tool\nyou have 2"
    ) in text
    assert policy.chat.tool_format.write(*read_calls(call, [])).replace('"2"', "2") == call


def test_a_format_that_cannot_be_read_is_refused(project):
    project.environment(SHOP + GET_REWARD)
    model = tiny.save_model(project.folder / "model", template=template("call {{ f.name }} with {{ f.arguments }}"))
    with pytest.raises(InputError, match=r"form that is not supported: .call probe_tool"):
        play(project, ["a"], f"model.name={model}")


@pytest.mark.parametrize(
    ("call", "answer"),
    [
        ('{"name": "bye", "arguments": {}}', "there is no tool 'bye'"),
        ('{"name": "get_reward", "arguments": {}}', "there is no tool 'get_reward'"),
        ('{"name": "buy", "arguments": {"item": "pen", "count": "many"}}', "count: Input should be a valid integer"),
        ('{"name": "buy", "arguments": {"item": "ink"}}', "ValueError: not in stock"),
        ('{"name": "buy", "arguments": {"item": ', "could not be read"),
        ('{"name": "look"}', '{"pen": 3}'),
    ],
)
def test_whatever_a_call_gives_is_an_observation(project, call, answer):
    project.environment(SHOP + GET_REWARD)
    (episode, *_), _ = play(project, [f"<tool_call>{call}</tool_call>", "Done."])
    assert answer in episode.turns[1].prompt and episode.reward == 0


def test_a_call_inside_reasoning_is_not_made():
    call = FORMATS["none"][1]
    assert read_calls(f"<think>{call}</think>No.", []) == read_calls(f"<think>{call}", []) == ()
    assert len(read_calls(f"{call}</think>{call}{call}", [])) == 2
    assert read_calls('{"name": "Ada", "age": 3}', []) == ()


def test_reward_functions_see_the_environments_even_after_the_turn_limit(project):
    project.environment(SHOP, "reward: 'reward.py:score'")
    project.reward("def score(environments, **_): return [env.reward + len(env.bought) for env in environments]")
    (episode, *_), _ = play(project, [FORMATS["none"][1]], "rollout.max_turns=1")
    assert (episode.reward, episode.limit, episode.success) == (3, "rollout.max_turns", True)
