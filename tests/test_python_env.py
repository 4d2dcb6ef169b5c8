"""`env.kind: python`."""

import psutil
import pytest
import tiny
from scripted import play

from rlrollout.config.paths import experiments_folder


def returning(result, reset="return 'begin'", prefix=""):
    return (
        f"import asyncio, os, random, signal, time, types\nclass Env:\n"
        f"    {prefix}def reset(self, seed):\n        {reset}\n"
        f"    {prefix}def step(self, reply):\n        return {result}\n"
    )


@pytest.mark.parametrize(
    ("result", "reward", "success", "truncated"),
    [
        ("'', 1, True", 1, True, False),
        ("None, 1, True, {'success': False}", 1, False, False),
        ("{'a': 1}, 0.2, False, True, {}", 0.2, False, True),
        ("{'observation': 'x', 'reward': 0.2, 'done': True, 'success': True}", 0.2, True, False),
        ("types.SimpleNamespace(observation='x', reward=True, done=True)", 1, True, False),
        ("'x', 0.1, False", 0.8, False, True),
        ("'x', None, False", 0, False, True),
    ],
)
@pytest.mark.parametrize("prefix", ["", "async "])
def test_what_a_step_may_return(project, result, reward, success, truncated, prefix):
    project.environment(returning(result, prefix=prefix))
    (episode, *_), _ = play(project, ["a"])
    assert (episode.reward, episode.success, episode.truncated) == (reward, success, truncated)


def test_a_level_is_not_summed(project):
    project.environment(returning("'x', float(reply), reply == '0.5'"), "step_rewards: last")
    (episode, *_), _ = play(project, ["0.25", "0.75", "0.5"])
    assert episode.reward == 0.5 and [turn.reward for turn in episode.turns] == [0.25, 0.5, -0.25]


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("1 / 0", "step raised ZeroDivisionError: division by zero (env.py line 6)"),
        ("'only text'", "step must return (observation, reward, done)"),
        ("'x', 'good', True", "a reward must be a number"),
        ("'x', float('nan'), True", "the reward nan"),
        ("'x', None, True", "without any reward"),
        ("{'obs': 'x', 'reward': 1}", "unknown key 'obs'"),
        ("os._exit(3)", "its process ended"),
        ("time.sleep(600)", "env.step_timeout"),
        ("sum(range(10**15))", "env.step_timeout"),
    ],
)
def test_a_fault_fails_its_own_episode_and_the_slot_comes_back(project, result, reason):
    project.environment(returning(f"({result}) if reply == 'bad' else ('', 1, True)"), "pool_size: 4, step_timeout: 1")
    replies = iter(["bad", *["good"] * 11])
    episodes, _ = play(project, lambda _: next(replies), groups=3)
    (failed,) = (episode for episode in episodes if episode.status == "failed")
    assert failed.reward is None and reason in failed.reason
    assert [episode.reward for episode in episodes].count(1) == 11
    assert not [child for child in psutil.Process().children(recursive=True) if "workers.main" in str(child.cmdline())]


def test_members_run_at_once_on_a_main_thread_with_the_same_task(project):
    project.environment("""
    import os, pathlib, random, signal, time
    class Env:
        def reset(self):
            return str(random.random())
        def step(self, reply):
            signal.signal(signal.SIGALRM, print)
            pathlib.Path(f"{os.getpid()}.here").touch()
            while len(list(pathlib.Path().glob("*.here"))) < 4:
                time.sleep(0.01)
            return "", random.random(), True
    """)
    episodes, _ = play(project, ["a"], groups=2)
    assert [len({episode.turns[0].prompt for episode in part}) for part in (episodes[:4], episodes)] == [1, 2]
    assert len({episode.reward for episode in episodes}) == 8


@pytest.mark.parametrize(
    ("reset", "prompt"),
    [
        ("def reset(self, answer): return f'It is {answer}.'", "Say it.\n\nIt is 007."),
        ("def reset(self, task): return task['prompt'] + task['answer']", "Say it.007"),
        ("def reset(self, **row): pass", "Say it."),
    ],
)
def test_a_task_files_row_reaches_reset(project, reset, prompt):
    (project.folder / "t.csv").write_text("prompt,answer\nSay it.,007\n")
    project.environment(f"class Env:\n    {reset}\n    def step(self, reply): return '', 1, True", "path: t.csv")
    assert play(project, ["a"], "eval.tasks=0")[0][0].turns[0].prompt == prompt


def test_a_table_of_tasks_needs_no_prompt(project):
    (project.folder / "t.csv").write_text("My word list\n\nword;Tier\ncat;1\n")
    project.environment(
        "class Env:\n    def reset(self, word, tier): return word + tier\n    def step(self, r): return '', 1, 1",
        "path: t.csv",
    )
    assert play(project, ["a"], "eval.tasks=0")[0][0].turns[0].prompt == "cat1"


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        ("class Envy: pass", "", "Did you mean 'Envy'?"),
        ("class Env: pass", "", "no method 'reset'"),
        ("class Env:\n def reset(self, sed): pass\n def step(self, a): pass", "", "takes 'sed'"),
        ("class Env:\n def reset(self): pass\n def tool(self): pass", "", "get_reward"),
        (returning("1"), "args: {size: 3}", "Env() raised TypeError"),
        (returning("1"), "tiers: [1, 2]", "does not take 'tier'"),
        (returning("1"), "pool_size: 3", "too small for a group of 4"),
        (returning("1"), "url: x", "belongs to env.kind openenv"),
        (returning("1"), "step_timout: 3", "Did you mean 'env.step_timeout'?"),
        ("import nothing_at_all", "", "No module named"),
    ],
)
def test_a_mistake_exits_2_before_the_model_loads(cli, project, source, settings, words):
    project.environment(source, settings)
    result = cli("train", "config.yaml")
    assert result.exit_code == 2 and words in result.stderr and "loading" not in result.stderr


def test_slow_tasks_get_their_share_of_training(cli, project):
    project.environment(
        """
    import random, time
    class Env:
        def reset(self, seed):
            self.delay = 0.1 if seed % 2 else 0.01
            return "go"
        def step(self, reply):
            time.sleep(self.delay)
            return "", random.random(), True
    """,
        "seeds: 20",
    )
    assert cli("train", "config.yaml", "run.steps=50", "rollout.max_staleness=2", "checkpoint.every=0").exit_code == 0
    slow = [int(each["task_id"].split()[1]) % 2 for each in project.episodes if each["status"] == "trained"]
    assert sum(slow) / len(slow) == 0.5
    assert max(step["staleness_max"] for step in project.lines("metrics.jsonl")) == 2


def test_hangs_and_errors_cost_only_their_episodes(cli, project):
    fate = "time.sleep(600) if (x := random.random()) < 0.04 else 1 / 0 if x < 0.12 else ('', x, x > 0.5)"
    project.environment(returning(fate), "step_timeout: 0.5, pool_size: 8")
    assert cli("train", "config.yaml", "run.steps=10").exit_code == 0
    failed = [each for each in project.episodes if each["status"] == "failed"]
    assert failed and all(each["reward"] is None for each in failed)
    project.assert_counts_add_up()


def test_an_environment_that_always_fails_ends_the_run_with_its_error(cli, project):
    project.environment(returning("1", reset="os._exit(1)"))
    result = cli("train", "config.yaml")
    assert result.exit_code == 1 and "The first error: The environment failed: its process ended" in result.stderr
    project.assert_counts_add_up()


def test_the_multi_turn_template_trains(cli, project, model_folder):
    assert cli("init", "new", "--template", "multi-turn").exit_code == 0
    assert cli("train", "new/config.yaml", f"model.name={model_folder}", "run.steps=1", "eval.tasks=4").exit_code == 0
    assert tiny.read_lines(next(project.folder.glob("runs/*/evals.jsonl")))[0]["scored"] == 4


def test_parcels_cannot_be_passed_without_reading_the_observation(project):
    project.environment((experiments_folder() / "templates/multi-turn/env.py").read_text().replace("Parcels", "Env"))

    def success(city):
        def reply(context):
            return city(context) if "Tracking" in context else context.split("parcel ")[1][:5]

        episodes, _ = play(project, reply, "rollout.group_size=2", groups=60)
        return sum(episode.success for episode in episodes) / len(episodes)

    assert success(lambda context: context.split("now in ")[1].split(".")[0]) == 1
    assert success(lambda _: "Paris") < 0.2


@pytest.mark.parametrize("done", [True, False])
def test_the_last_reward_is_added_to_a_level_however_the_episode_ends(project, done):
    source = returning(f"'x', 0.6, {done}") + "    def get_reward(self):\n        return 0.1\n"
    project.environment(source, "step_rewards: last")
    (episode, *_), _ = play(project, ["a"], "rollout.max_turns=2")
    assert episode.reward == 0.7 == pytest.approx(sum(turn.reward for turn in episode.turns))


@pytest.mark.parametrize(
    ("result", "settings", "success"),
    [
        ("'', None, True, {'success': False}", "", False),
        ("'', None, True, {'success': False}", "success_reward: score", True),
        ("'', None, True", "", True),
        ("'', 0, True", "", False),
        ("'', 0, True", "success_reward: score", True),
    ],
)
def test_who_judges_success_beside_a_reward_function(project, caplog, result, settings, success):
    project.reward("def score(completions): return [1] * len(completions)")
    project.environment(returning(result), f"reward: 'reward.py:score', {settings}")
    (episode, *_), _ = play(project, ["a"])
    assert (episode.reward, episode.success) == (1, success)
    assert caplog.text.count("set env.success_reward") == ((result, settings) == ("'', 0, True", ""))


def test_annotations_may_name_what_only_type_checkers_import(project):
    project.reward("def score(completions: Sequence[str]): return [1] * len(completions)")
    source = returning("'', 1, True").replace("seed)", "seed: Seed)").replace("reply)", "reply: Text)")
    project.environment(source, "reward: 'reward.py:score'")
    assert play(project, ["a"])[0][0].reward == 2


def test_a_tool_whose_types_are_not_imported_is_refused_by_name(project, cli):
    project.environment("""
        class Env:
            def reset(self):
                return "go"

            def get_reward(self):
                return 0

            def pay(self, amount: "Money"):
                return "paid"
    """)
    result = cli("train", "config.yaml")
    assert result.exit_code == 2 and "the tool pay" in " ".join(result.stderr.split())
