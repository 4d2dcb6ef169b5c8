"""From a plan to what the loop trains, with the cheap checks first."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from rlrollout.config.environments import GymnasiumConfig, ProxyConfig
from rlrollout.config.schema import Config
from rlrollout.errors import require_extra
from rlrollout.model.source import check_model, naming
from rlrollout.orchestrator.plan import Plan, ResumePoint
from rlrollout.orchestrator.progress import Progress
from rlrollout.orchestrator.proxy_parts import check_proxy
from rlrollout.orchestrator.startup import check_training, load_chat, open_slots
from rlrollout.orchestrator.trackers import require_trackers
from rlrollout.orchestrator.trainee import Trainee


async def check_plan(plan: Plan) -> None:
    """Every check that needs neither the model nor the network."""
    _require_extras(config := plan.config)
    if isinstance(config.env, GymnasiumConfig):
        from rlrollout.orchestrator.control import check_control, fingerprint

        plan.resume_point(fingerprint((await check_control(config))[0]))
        return
    async with AsyncExitStack() as stack:
        _, tasks, _, _ = await check_training(config, stack)
        if isinstance(config.env, ProxyConfig):
            await check_proxy(config.env, stack)
    runs_here = config.backend.kind != "tinker"
    check_model(config.model.name, download=False, runs_here=runs_here)
    if teacher := config.distill.teacher:
        with naming("distill.teacher"):
            check_model(teacher, download=False, runs_here=runs_here)
    plan.resume_point(tasks.fingerprint())


async def load_trainee(
    plan: Plan, progress: Progress, stack: AsyncExitStack
) -> tuple[Trainee[Any], ResumePoint | None]:
    """Also claims the run folder."""
    _require_extras(plan.config)
    if plan.folder.exists():
        plan.claim_folder()
    stack.callback(lambda: plan.folder.release())
    load = _load_control if isinstance(plan.config.env, GymnasiumConfig) else _load_language
    return await load(plan, progress, stack)


def _require_extras(config: Config) -> None:
    require_trackers(config.tracking)
    if config.backend.kind == "tinker":
        require_extra("tinker", "tinker")
    if config.ray.enabled:
        require_extra("ray", "ray")
    if isinstance(config.env, GymnasiumConfig):
        require_extra("gymnasium", "gymnasium")


async def _load_control(
    plan: Plan, progress: Progress, stack: AsyncExitStack
) -> tuple[Trainee[Any], ResumePoint | None]:
    from rlrollout.orchestrator.control import ControlTrainee, check_control, fingerprint

    games, weights = await check_control(plan.config)
    resumed = plan.resume_point(fingerprint(games))
    trainee = await ControlTrainee.load(plan.config, games, weights, resumed, progress, stack)
    plan.claim_folder()
    return trainee, resumed


async def _load_language(
    plan: Plan, progress: Progress, stack: AsyncExitStack
) -> tuple[Trainee[Any], ResumePoint | None]:
    environment, tasks, curriculum, transcripts = await check_training(plan.config, stack)
    fingerprint = await asyncio.to_thread(tasks.fingerprint)
    resumed, config, proxy = plan.resume_point(fingerprint), plan.config, None
    if isinstance(config.env, ProxyConfig):
        proxy = await check_proxy(config.env, stack)
        proxy.reserve_port(config.env, stack)
    demonstrates = config.warm_start.demonstrations and (config.warm_start.rehearse or not resumed)
    if demonstrates or not config.ray.worker_count:
        await open_slots(environment, tasks, progress)
    chat = await load_chat(config, environment, tasks.train + tasks.held_out, progress, training=True)
    from rlrollout.orchestrator.language import LanguageTrainee, Parts
    from rlrollout.orchestrator.language_loading import place_parts

    placed = await place_parts(config, environment, chat, resumed.checkpoint if resumed else None, progress, stack)
    plan.claim_folder()
    parts = Parts(environment, tasks, curriculum, transcripts, fingerprint, chat, *placed, proxy)
    return LanguageTrainee(config, parts, plan.folder, progress), resumed
