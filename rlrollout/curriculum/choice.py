"""Builds the curriculum that a config asks for, and picks the tasks of its warm start."""

from itertools import islice, zip_longest
from random import Random

from rlrollout.config.environments import EnvConfig, SeededConfig
from rlrollout.config.schema import Config, CurriculumConfig
from rlrollout.curriculum.base import Curriculum
from rlrollout.curriculum.tiered import TieredCurriculum
from rlrollout.curriculum.tiers import order_tiers
from rlrollout.errors import InputError, suggest
from rlrollout.types import Task


def make_curriculum(tasks: list[Task], config: CurriculumConfig, env: EnvConfig, seed: int) -> Curriculum:
    listed = list(map(str, env.tiers)) if isinstance(env, SeededConfig) and env.tiers else None
    tiers = [] if config.strategy == "uniform" else order_tiers(tasks, config.order or listed)
    if config.strategy == "tiered" or len(tiers) > 1:
        return TieredCurriculum(tasks, tiers, config, seed)
    from rlrollout.curriculum.uniform import UniformCurriculum

    return UniformCurriculum(tasks, seed)


def choose_for_demonstration(config: Config, tasks: list[Task]) -> list[Task]:
    """At random from each tier that is asked for, and evenly over skills."""
    wanted, random = config.warm_start.demonstrations, Random(config.run.seed)
    chosen: list[Task] = []
    for tier, number in wanted.items() if isinstance(wanted, dict) else [(None, wanted)] if wanted else []:
        candidates = [task for task in tasks if tier is None or task.tier == tier]
        if not candidates:
            hint = suggest(str(tier), {task.tier for task in tasks if task.tier})
            raise InputError(f"warm_start.demonstrations: no training task has the tier '{tier}'. {hint}")
        by_skill: dict[str | None, list[Task]] = {}
        for task in random.sample(candidates, len(candidates)):
            by_skill.setdefault(task.skill, []).append(task)
        chosen += islice(filter(None, (task for row in zip_longest(*by_skill.values()) for task in row)), number)
    return chosen
