"""`env.kind: reasoning_gym`: generated questions, with their difficulty levels as tiers."""

from importlib import import_module
from pathlib import Path
from typing import Any

from rlrollout.config.environments import ReasoningGymConfig, RewardConfig
from rlrollout.config.schema import Config
from rlrollout.envs.dataset import DatasetEnvironment
from rlrollout.envs.tasks import TaskSets, make_task, split
from rlrollout.envs.workers.process import WorkerProcess
from rlrollout.errors import InputError

# Their scorers pass the reply to `eval`, or to SymPy's parser, which calls it.
EXECUTING_SCORERS = frozenset(
    {
        "binary_matrix",
        "countdown",
        "intermediate_integration",
        "n_queens",
        "polynomial_multiplication",
        "puzzle24",
        "simple_integration",
        "spiral_matrix",
        "string_insertion",
    }
)


class ReasoningGymEnvironment(DatasetEnvironment):
    def __init__(self, config: Config) -> None:
        env = config.env
        assert isinstance(env, ReasoningGymConfig)
        if env.name in EXECUTING_SCORERS:
            raise InputError(f"env.name: '{env.name}' is refused, because its scorer runs the model's text as code.")
        if env.name == "composite":
            raise InputError("env.name: 'composite' is not supported. Name one dataset.")
        scorer = f"{Path(__file__).with_name('library.py')}:reasoning_gym"
        own = RewardConfig(name=scorer, args={"name": env.name, "settings": env.args})
        super().__init__(config.replace("env", reward=[own, *env.reward]))
        self._env = env

    async def read_tasks(self) -> TaskSets:
        env = self._env
        worker = await WorkerProcess.start(int)
        try:
            rows = await worker.call(_rows, env.name, env.levels, env.tasks_per_level, env.args)
        finally:
            await worker.close()
        tasks = [make_task(f"{env.name} {row['tier']}/{row['item']}", row, env) for row in rows]
        return split(tasks, env.holdout) if self.config.eval.tasks else TaskSets(tasks, [])


def _rows(*arguments: Any) -> list[dict[str, Any]]:
    """The library is slow to import, and some of its tasks use the global generator, so it stays in workers."""
    return list(import_module("rlrollout.envs.reasoning.library").rows(*arguments))
