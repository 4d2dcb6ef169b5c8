"""`env.kind: aws`: cloud tasks, played with the AWS CLI on an emulator."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import count, islice
from typing import Any

from rlrollout.config.environments import AwsConfig
from rlrollout.config.paths import experiments_folder
from rlrollout.config.schema import Config
from rlrollout.envs.aws import commands, emulator
from rlrollout.envs.aws.containment import bare_environment
from rlrollout.envs.aws.scenarios import make_scenario
from rlrollout.envs.aws.slot import AwsSlot
from rlrollout.envs.aws.templates import TIERS, Template, load_templates
from rlrollout.envs.base import Environment
from rlrollout.envs.slots import SlotPool
from rlrollout.envs.tasks import TaskSets, digest
from rlrollout.envs.workers.pool import WorkerPool
from rlrollout.envs.workers.process import WorkerForker
from rlrollout.errors import EpisodeError, InputError, RunError, suggest
from rlrollout.types import HELD_OUT_SEEDS, Json, Task

_MOST_EMULATORS_BY_DEFAULT = 64
_UNSEEN_TASKS_A_TEMPLATE = 5


class AwsEnvironment(Environment):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert isinstance(config.env, AwsConfig)
        self._env, self._templates = config.env, load_templates(config.env.files)
        self._emulators = WorkerForker(emulator.preload, bare_environment())
        self._cli = WorkerPool(min(8, max(2, os.cpu_count() or 1)), commands.start, bare_environment())

    def pool_size(self) -> int:
        return self._env.pool_size or min(
            super().pool_size(), max(_MOST_EMULATORS_BY_DEFAULT, self.config.rollout.group_size)
        )

    async def make_pool(self, size: int, tasks: TaskSets) -> SlotPool:
        slots = [AwsSlot(self._emulators, self._cli, self._env, self._templates) for _ in range(size)]
        try:
            await slots[0].ensure_started()
        except (EpisodeError, RunError) as error:
            raise RunError(f"Cannot start the AWS emulator. {error}") from None
        return SlotPool(slots)

    async def read_tasks(self) -> TaskSets:
        tasks = await asyncio.to_thread(self._generate)
        await self._parse_own_commands()
        return tasks

    def make_tasks(self, label: str, rows: Iterable[str | Mapping[str, Any]], first_number: int = 1) -> list[Task]:
        return [
            super(AwsEnvironment, self).make_tasks(label, [row], number)[0]
            if isinstance(row, str | list)
            else self._named({"seed": number, **row})
            for number, row in enumerate(rows, first_number)
        ]

    async def check_tasks(self, tasks: list[Task]) -> None:
        if bare := next((task for task in tasks if task.skill not in self._templates), None):
            raise InputError(f"{bare.id}: an AWS task is a row such as {{'template': 'create-bucket', 'seed': 1}}.")
        await super().check_tasks(tasks)

    def task_for(self, request: Json, tasks: TaskSets) -> Task:
        return self._named(request) if "template" in request else tasks.pick(request["seed"], request.get("tier"))

    async def close(self) -> None:
        await super().close()
        await self._emulators.close()
        await self._cli.close()

    async def _parse_own_commands(self) -> None:
        """Only the real parser knows the flags. It takes seconds to start, so the shipped tasks are left to tests."""
        shipped = experiments_folder()
        for template in self._chosen():
            if not (file := template.file).is_relative_to(shipped):
                scenario = make_scenario(template, self._templates, 0)
                checks = [check.command for check in scenario.checks]
                for field, listed in (("setup", scenario.setup), ("solution", scenario.solution), ("checks", checks)):
                    try:
                        for command in listed:
                            await self._cli.call(self._env.step_timeout, commands.parse, command)
                    except EpisodeError as error:
                        raise InputError(f"{file.name}, task {template.id}: {field}: {error}") from None

    def _named(self, row: Json) -> Task:
        name = str(row.get("template"))
        if name not in self._templates:
            raise InputError(f"There is no template '{name}'. {suggest(name, self._templates)}")
        return self._task(self._templates[name], int(row["seed"]))

    def _chosen(self) -> list[Template]:
        env, templates = self._env, list(self._templates.values())
        for pattern in env.templates or ():
            if not any(fnmatchcase(name, pattern) for name in self._templates):
                raise InputError(f"env.templates: nothing matches '{pattern}'. {suggest(pattern, self._templates)}")
        return [
            template
            for template in sorted(templates, key=lambda template: TIERS.index(template.tier))
            if template.tier in (env.tiers or TIERS)
            and any(fnmatchcase(template.id, each) for each in env.templates or "*")
        ]

    def _generate(self) -> TaskSets:
        chosen, wanted = self._chosen(), self.config.eval.tasks
        seen = [template for template in chosen if not template.unseen]
        if not seen:
            raise InputError("env.files, env.tiers and env.templates leave no task to train on.")
        train = [self._task(template, seed) for seed in range(self._env.tasks_per_template) for template in seen]
        # In an order that mixes the tiers, so that a few tasks are a fair sample.
        mixed = sorted(seen, key=lambda template: digest(template.id))
        held_out = list(islice((self._task(each, seed) for seed in count(HELD_OUT_SEEDS) for each in mixed), wanted))
        held_out += [
            self._task(template, HELD_OUT_SEEDS + number)
            for template in chosen
            for number in range(_UNSEEN_TASKS_A_TEMPLATE if wanted and template.unseen else 0)
        ]
        return TaskSets(train, held_out)

    def _task(self, template: Template, seed: int) -> Task:
        scenario = make_scenario(template, self._templates, seed)
        # `content` lets a resumed run notice that a template has changed.
        columns = {"seed": seed, "tier": template.tier, "skill": template.id, "content": digest(repr(scenario))}
        return Task(f"{template.id} {seed}", scenario.description, self._env.system, columns, True, template.unseen)
