"""One emulator, and the episode that is played on it."""

from collections.abc import Callable
from random import Random
from typing import Any

from rlrollout.config.environments import AwsConfig
from rlrollout.envs.aws import chaos, commands, emulator
from rlrollout.envs.aws.grading import Grade
from rlrollout.envs.aws.policy import find_command
from rlrollout.envs.aws.records import Call, Emulator
from rlrollout.envs.aws.scenarios import make_scenario
from rlrollout.envs.aws.templates import Template
from rlrollout.envs.workers.pool import WorkerPool
from rlrollout.envs.workers.process import WorkerForker
from rlrollout.envs.workers.slot import ProcessSlot
from rlrollout.errors import EpisodeError, RunError
from rlrollout.types import HELD_OUT_SEEDS, Action, Observation, Task


class AwsSlot(ProcessSlot):
    def __init__(
        self, emulators: WorkerForker, cli: WorkerPool, config: AwsConfig, templates: dict[str, Template]
    ) -> None:
        super().__init__(emulators, config.step_timeout)
        self._cli, self._config, self._templates = cli, config, templates

    async def build(self) -> None:
        assert self.worker
        self.emulator = Emulator(self.worker.pid, await self.call(emulator.start))
        if (status := await self._ask(commands.health)) != 200:
            raise EpisodeError(f"A new emulator answered HTTP {status} to its health check")

    async def reset(self, task: Task) -> Observation:
        template, seed = self._templates[task.columns["skill"]], task.columns["seed"]
        scenario = make_scenario(template, self._templates, seed)
        await self.ensure_started()
        self._grade = Grade(scenario, await self._ask(commands.prepare, scenario.setup, scenario.checks))
        if self._grade.achieved:
            raise EpisodeError(f"The checks of {template.id} all pass before the agent has done anything")
        self._chaos_chance = chaos.CHANCE_BY_TIER.get(template.tier, 0.0) * self._config.chaos
        self._chaos_seed, self._steps, self._disturbed, self._paid = f"{template.id}/{seed}", 0, False, 0.0
        self._undoable: list[Call] = []
        self._patience, self._idle_steps = self._config.patience if seed < HELD_OUT_SEEDS else None, 0
        return Observation(scenario.description, info={"template": template.id, "tier": template.tier})

    async def step(self, action: Action) -> Observation:
        grade, command = self._grade, find_command(action.text)
        self._steps += 1
        if command is None:
            ok, output = False, "Refused: reply with one command that starts with 'aws'"
            grade.observe("", ok, output, None)
        elif command.split() == ["aws", "help", "--task-hint"]:
            ok, output = True, grade.hint()
        else:
            outcome = await self._ask(commands.act, command, grade.scenario.checks)
            ok, output, before = outcome.ok, outcome.output, sum(grade.passing)
            grade.observe(command, ok, output, outcome.passing)
            if sum(grade.passing) > before:
                self._undoable += filter(None, map(chaos.opposite, outcome.calls))
            if not grade.achieved:
                await self._maybe_disturb()
            if len(output) > self._config.max_output:
                output = f"{output[: self._config.max_output]}..."
        self._idle_steps = 0 if grade.score > self._paid else self._idle_steps + 1
        given_up = not grade.achieved and self._idle_steps == self._patience
        reward, self._paid = grade.score - self._paid, grade.score
        info = {
            "command_success": ok,
            "score": grade.score,
            "partial_progress": grade.progress,
            "hints_used": grade.hints,
            "rollbacks": grade.rollbacks,
            "chaos_occurred": self._disturbed,
        }
        return Observation(
            output or "(no output)", reward, grade.achieved or given_up, grade.achieved, given_up, info=info
        )

    async def solution(self) -> list[Action]:
        self._chaos_chance, self._patience = 0.0, None  # a fixed list of commands cannot react to either
        return [Action(command) for command in self._grade.scenario.solution]

    async def _maybe_disturb(self) -> None:
        """Each member of a group meets chaos at the same steps."""
        random, grade = Random(f"{self._chaos_seed}/{self._steps}"), self._grade
        if self._undoable and random.random() < self._chaos_chance:
            call = self._undoable.pop(random.randrange(len(self._undoable)))
            passing = await self._ask(commands.interfere, call, grade.scenario.checks)
            self._disturbed |= passing != grade.passing
            grade.passing = passing

    async def _ask[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """After a fault, or a request that may still be running, the emulator is replaced."""
        assert self.worker
        try:
            return await self._cli.call(self._config.step_timeout, function, self.emulator, *arguments)
        except BaseException as error:
            self.worker.kill()
            if isinstance(error, TimeoutError):
                raise EpisodeError(
                    f"The emulator took more than env.step_timeout, {self._config.step_timeout:g} s"
                ) from None
            if isinstance(error, RunError):
                raise EpisodeError(f"The AWS CLI failed: {error}") from None
            raise
