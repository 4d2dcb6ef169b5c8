"""Builds the parts of a language model's run, in this process or on Ray."""

import logging
from contextlib import AsyncExitStack
from typing import Any

from rlrollout.config.schema import Config
from rlrollout.envs.base import Environment
from rlrollout.envs.slots import all_or_none
from rlrollout.model.chat import Chat
from rlrollout.orchestrator.crew import Crew, LocalCrew
from rlrollout.orchestrator.engines import place_on_tinker, place_on_vllm
from rlrollout.orchestrator.language_worker import LanguageWorker
from rlrollout.orchestrator.placement import Learners, Placement, place_learner, place_policy_sampler, place_training
from rlrollout.orchestrator.progress import Progress
from rlrollout.store.checkpoints import Checkpoint

logger = logging.getLogger(__name__)


async def place_parts(
    config: Config,
    environment: Environment,
    chat: Chat,
    checkpoint: Checkpoint | None,
    progress: Progress,
    stack: AsyncExitStack,
) -> tuple[Learners, Crew[LanguageWorker], Placement | None]:
    if not config.ray.enabled:
        place = {"local": place_training, "vllm": place_on_vllm, "tinker": place_on_tinker}[config.backend.kind]
        local = await place(config, chat, checkpoint, stack)
        return local.learners, LocalCrew(LanguageWorker(config, environment, chat, local.sampler)), local

    from rlrollout.orchestrator.cluster.connection import connect

    cluster = await connect(config, progress, stack)  # before anything imports Ray, which reads its settings then
    from rlrollout.orchestrator.cluster.learners import RayLearners
    from rlrollout.orchestrator.cluster.workers import RayCrew

    at_once = (config.rollout.max_staleness + 1) * config.rollout.groups_per_step
    if config.ray.worker_count > at_once and not config.rollout.steps:
        logger.warning(
            f"At most {at_once} groups run at once, so some of the {config.ray.worker_count} workers will be idle. "
            "Raise rollout.groups_per_step or rollout.max_staleness."
        )

    async def start_crew() -> Crew[LanguageWorker]:
        if config.ray.worker_count:
            return await RayCrew.start(cluster, LanguageWorker.open, stack)
        return LocalCrew(LanguageWorker(config, environment, chat, await place_policy_sampler(config, chat, stack)))

    placing = (
        RayLearners.start(cluster, checkpoint, stack)
        if config.ray.learners
        else place_learner(config, checkpoint, stack)
    )
    started: list[Any] = await all_or_none([placing, start_crew()])
    learners, crew = started
    await crew.publish(await learners.weights(), learners.version)
    return learners, crew, None
