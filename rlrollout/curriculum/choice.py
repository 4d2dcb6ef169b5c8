"""Builds the curriculum that a config asks for."""

from rlrollout.config.environments import EnvConfig, SeededConfig
from rlrollout.config.schema import CurriculumConfig
from rlrollout.curriculum.base import Curriculum
from rlrollout.curriculum.tiered import TieredCurriculum
from rlrollout.curriculum.tiers import order_tiers
from rlrollout.types import Task


def make_curriculum(tasks: list[Task], config: CurriculumConfig, env: EnvConfig, seed: int) -> Curriculum:
    listed = list(map(str, env.tiers)) if isinstance(env, SeededConfig) and env.tiers else None
    tiers = [] if config.strategy == "uniform" else order_tiers(tasks, config.order or listed)
    if config.strategy == "tiered" or len(tiers) > 1:
        return TieredCurriculum(tasks, tiers, config, seed)
    from rlrollout.curriculum.uniform import UniformCurriculum

    return UniformCurriculum(tasks, seed)
