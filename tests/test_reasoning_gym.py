import subprocess
import sys

from scripted import play

from rlrollout.envs.reasoning.environment import EXECUTING_SCORERS


def solve(context):
    return f"So: <answer>{eval(context.split('problem: ')[1].split('=')[0])}</answer>"


def test_levels_are_tiers_and_the_librarys_scorer_judges(cli, project):
    project.use("kind: reasoning_gym, name: chain_sum, levels: [0, 2], tasks_per_level: 30")
    episodes, _ = play(project, lambda context: solve(context) if len(context) % 2 else "no", groups=40)
    assert {episode.task_id.split()[1][0] for episode in episodes} == {"0", "2"}
    assert {(episode.text == "no", episode.reward) for episode in episodes} == {(True, 0), (False, 1)}
    result = cli("eval", "config.yaml")
    assert result.exit_code == 0 and "tier 0:" in result.stdout and "tier 2:" in result.stdout


def test_mistakes_and_executing_scorers_are_refused(cli, project):
    for name, words in (
        ("countdown", "runs the model's text"),
        ("chain_sun", "'chain_sum'"),
        ("chain_sum, levels: [40]", "levels 0 to"),
    ):
        project.use(f"kind: reasoning_gym, name: {name}")
        result = cli("train", "config.yaml", "--dry-run")
        assert result.exit_code == 2 and words in result.stderr


def test_an_unlisted_scorer_cannot_run_a_reply_either(tmp_path):
    script = f"""
from rlrollout.envs.reasoning import library
from rlrollout.errors import RunError
for name in {sorted(EXECUTING_SCORERS | {"number_sorting", "bitwise_arithmetic"})}:
    prompt = library.rows(name, [0], 1, {{}})[0]["prompt"]
    try:
        library.reasoning_gym(["open('decoy', 'w')"], [prompt], [0], [0], name, {{}})
    except RunError:
        print(name)
"""
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert set(output.stdout.split()) == EXECUTING_SCORERS and not (tmp_path / "decoy").exists()
