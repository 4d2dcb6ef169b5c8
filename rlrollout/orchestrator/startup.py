"""The stages before a first token, cheapest first, so that a mistake is reported before anything slow."""

import asyncio
import importlib
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from rlrollout.config.schema import Config
from rlrollout.curriculum.base import Curriculum
from rlrollout.curriculum.choice import choose_for_demonstration, make_curriculum
from rlrollout.envs.base import Environment
from rlrollout.envs.kinds import make_environment
from rlrollout.envs.tasks import TaskSets
from rlrollout.envs.transcripts import Transcript, read_transcripts
from rlrollout.model.source import check_model
from rlrollout.orchestrator.progress import Progress
from rlrollout.types import Task

if TYPE_CHECKING:
    from rlrollout.model.chat import Chat


async def check_environment(
    config: Config, stack: AsyncExitStack, *, training: bool = False
) -> tuple[Environment, TaskSets]:
    """Reads and checks the tasks. `Environment.open` then connects or starts the slots."""
    environment = make_environment(config)
    stack.push_async_callback(environment.close)
    if training:
        environment.require_room_for_groups()
    return environment, await environment.load_tasks()


async def check_training(
    config: Config, stack: AsyncExitStack
) -> tuple[Environment, TaskSets, Curriculum, list[Transcript]]:
    environment, tasks = await check_environment(config, stack, training=True)
    curriculum = await asyncio.to_thread(make_curriculum, tasks.train, config.curriculum, config.env, config.run.seed)
    path = config.warm_start.path
    transcripts = await asyncio.to_thread(read_transcripts, path, config.env, tasks.held_out) if path else []
    choose_for_demonstration(config, tasks.train)
    return environment, tasks, curriculum, transcripts


async def open_slots(environment: Environment, tasks: TaskSets, progress: Progress) -> None:
    progress.begin("waiting for the environment")
    await environment.open(tasks)


async def load_chat(
    config: Config, environment: Environment, tasks: list[Task], progress: Progress, *, training: bool = False
) -> "Chat":
    """Also pays for importing torch, off the event loop."""

    def load() -> "Chat":
        check_model(config.model.name, runs_here=config.backend.kind != "tinker")
        importlib.import_module("rlrollout.orchestrator.placement")
        from rlrollout.model.chat import Chat, check_teacher
        from rlrollout.rollout.prompts import check_prompts

        chat = Chat(config.model)
        if training and config.distill.teacher:
            check_teacher(config.distill.teacher, chat, runs_here=config.backend.kind != "tinker")
        check_prompts(chat, tasks)
        environment.use_tokens_of(chat)
        return chat

    progress.begin(f"loading {config.model.name}")
    return await asyncio.to_thread(load)
