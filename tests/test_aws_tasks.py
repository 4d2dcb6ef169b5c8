"""The shipped AWS tasks, and task files of users' own."""

import asyncio
import shlex
import shutil
from contextlib import AsyncExitStack

import pytest

from rlrollout.config.loading import load_config
from rlrollout.config.paths import experiments_folder
from rlrollout.envs.aws.scenarios import make_scenario
from rlrollout.envs.aws.templates import TIERS, load_templates
from rlrollout.orchestrator.startup import check_environment
from rlrollout.types import HELD_OUT_SEEDS, Action

TEMPLATES = load_templates([str(experiments_folder() / "aws-tasks")])

OWN = """
- id: mine
  tier: beginner
  values: {name: name, code: [007]}
  wordings: [Store $code as $name.]
  held_out_wordings: [Save $code under $name.]
  solution: [aws ssm put-parameter --name $name --value $code --type String]
  checks:
    - {command: aws ssm get-parameter --name $name, query: Parameter.Value, equals: $code}
"""


async def problems_of(*overrides):
    """What is wrong with each template: its solution must pass at its last command, and idling must earn nothing."""
    problems = {}
    async with AsyncExitStack() as stack:
        config = load_config({"env": {"kind": "aws", "tasks_per_template": 1}}, overrides, needs_model=False)
        environment, tasks = await check_environment(config, stack)
        await environment.open(tasks)
        play = environment.start(environment.pool.slots[0])
        for name in {task.skill for task in tasks.train + tasks.held_out}:
            for seed in (0, HELD_OUT_SEEDS):
                play = environment.start(play.slot)
                try:
                    await play.reset(environment.task_for({"template": name, "seed": seed}, tasks))
                    idle = await play.step(Action("aws sts get-caller-identity"))
                    assert (idle.reward, idle.success) == (0, False)
                    for action in await play.slot.solution():
                        assert (await play.step(action)).info["command_success"], play.observation.text
                    assert (play.reward, play.success, play.done) == (1, True, True)
                except Exception as error:
                    problems[name] = repr(error)
    return problems


def test_every_solution_passes_and_doing_nothing_fails():
    assert asyncio.run(problems_of(f"env.files={load_config('aws').env.files}")) == {}


def test_the_catalogue_is_wide_and_holds_out_values_and_wordings():
    scenarios = {name: make_scenario(template, TEMPLATES, 0) for name, template in TEMPLATES.items()}
    assert len(TEMPLATES) >= 60 and {template.tier for template in TEMPLATES.values()} == set(TIERS)
    assert len({command.split()[1] for each in scenarios.values() for command in each.solution}) >= 10
    for name in ("create-bucket", "set-log-retention", "set-visibility-timeout"):
        train, held_out = (
            {shlex.split(make_scenario(TEMPLATES[name], TEMPLATES, first + n).solution[0])[-1] for n in range(300)}
            for first in (0, HELD_OUT_SEEDS)
        )
        assert len(train) > 5 and not train & held_out
    drifts = {len(make_scenario(TEMPLATES["drifted-bucket"], TEMPLATES, seed).solution) for seed in range(30)}
    assert drifts == {2, 3}


def test_the_experiment_is_mostly_tasks_of_several_commands_and_keeps_unseen_templates_apart():
    async def read():
        async with AsyncExitStack() as stack:
            return (await check_environment(load_config("aws"), stack))[1]

    tasks = asyncio.run(read())
    scored = [task for task in tasks.held_out if not task.apart]
    templates = load_templates(load_config("aws").env.files)
    solutions = [make_scenario(templates[task.skill], templates, task.columns["seed"]).solution for task in scored]
    assert len(scored) >= 100 and len({task.skill for task in scored}) >= 15
    assert sum(len(solution) > 1 for solution in solutions) >= len(scored) / 2
    assert {task.skill for task in tasks.held_out if task.apart}.isdisjoint(task.skill for task in tasks.train)
    assert {task.prompt for task in scored}.isdisjoint(task.prompt for task in tasks.train)


def test_a_users_file_works_as_saved_on_windows(project):
    (project.folder / "mine.yaml").write_bytes(OWN.replace("\n", "\r\n").encode("utf-8-sig"))
    templates = load_templates(["mine.yaml"])
    assert make_scenario(templates["mine"], templates, 0).description.startswith("Store 007 as")
    assert asyncio.run(problems_of("env.files=mine.yaml")) == {}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("  checks:", "  check:", "task mine: check: there is no such field. Did you mean 'checks'?"),
        ("beginner", "easy", "task mine: tier:"),
        ("name: name", "name: nam", "task mine: values.name:"),
        ("as $name", "as $nmae", "task mine: wordings: $nmae is not among its values. Did you mean 'name'?"),
        ("put-parameter", "send-command", "task mine: solution: 'ssm send-command' is not available"),
        ("Parameter.Value", "Parameter..Value", "task mine: checks: the query is not valid"),
        ("  tier:", "  parts: [nothing]\n  tier:", "task mine: parts: no earlier task"),
        ("Save $code under", "Store $code as", "task mine: held_out_wordings"),
        ("- id", "id", "not valid YAML"),
        ("get-parameter --name", "get-parameter --nmae", "task mine: checks: The task's command"),
        (" --value $code", "", "task mine: solution: The task's command"),
    ],
)
def test_a_bad_task_file_exits_2_with_the_task_and_the_field(cli, project, old, new, words):
    (project.folder / "mine.yaml").write_text(OWN.replace(old, new))
    project.use("kind: aws, files: mine.yaml")
    result = cli("train", "config.yaml", "--dry-run")
    assert result.exit_code == 2 and "mine.yaml" in result.stderr and words in result.stderr


def test_a_failed_set_up_fails_the_episode(project):
    (project.folder / "mine.yaml").write_text(OWN + "  setup: [aws s3api delete-bucket --bucket absent]")
    assert "EpisodeError" in (problem := asyncio.run(problems_of("env.files=mine.yaml"))["mine"])
    assert "set-up command" in problem and "NoSuchBucket" in problem


@pytest.mark.parametrize(
    "check",
    [
        "{command: aws ssm get-parameter --name $name, query: Parameter.Value, equals: old, missing: true}",
        "{command: aws ssm describe-parameters, query: 'length(Parameters[0].Name) > `0`'}",
    ],
)
def test_a_check_may_rule_a_value_out_or_read_what_is_not_there_yet(project, check):
    source = OWN[: OWN.index("    - {command")] + f"    - {check}\n"
    if "old" in check:
        source = source.replace("String]", "String --overwrite]")
        source += "  setup: [aws ssm put-parameter --name $name --value old --type String]"
    (project.folder / "mine.yaml").write_text(source)
    assert asyncio.run(problems_of("env.files=mine.yaml")) == {}


def test_a_copy_of_the_shipped_tasks_passes_the_parser(cli, project):
    shutil.copytree(experiments_folder() / "aws-tasks", project.folder / "tasks")
    project.use("kind: aws, files: tasks, tasks_per_template: 1")
    assert cli("train", "config.yaml", "--dry-run").exit_code == 0
