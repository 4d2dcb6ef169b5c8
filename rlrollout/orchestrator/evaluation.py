"""Plays held-out tasks, during a run or for `rlrollout eval`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from rlrollout.config.environments import is_url
from rlrollout.config.loading import load_config
from rlrollout.config.paths import absolute
from rlrollout.config.scaling import RayConfig
from rlrollout.config.schema import Config
from rlrollout.envs.rewards.builtin import TOKEN_MATCH
from rlrollout.envs.slots import all_or_none
from rlrollout.envs.tasks import prompt_key
from rlrollout.errors import InputError, require_extra
from rlrollout.model.source import check_model
from rlrollout.orchestrator.plan import with_checkpoints
from rlrollout.orchestrator.progress import Progress
from rlrollout.orchestrator.rescoring import Saved, rescore
from rlrollout.orchestrator.scores import compare, summarise
from rlrollout.orchestrator.startup import check_environment, load_chat, open_slots
from rlrollout.store.discovery import find_checkpoint, newest_run
from rlrollout.store.run_folder import RunFolder
from rlrollout.types import Group, Json, Sampling, Stream, Task

logger = logging.getLogger(__name__)


async def play_held_out(
    config: Config, play: Callable[[Group, Sampling], Awaitable[None]], tasks: list[Task], progress: Progress
) -> list[Group]:
    settings, rollout = config.eval, config.rollout
    sampling = Sampling(Stream.EVALUATION, settings.temperature_or(rollout.temperature), rollout.max_new_tokens)
    chosen = tasks[: settings.tasks] + [task for task in tasks[settings.tasks :] if task.apart]
    groups = [Group.of(index, task, settings.samples) for index, task in enumerate(chosen)]
    waiting = iter(groups)

    async def play_some() -> None:
        for group in waiting:
            await play(group, sampling)
            progress.done += len(group.episodes)

    progress.begin("evaluating", len(groups) * settings.samples)
    await all_or_none(play_some() for _ in range(min(len(groups), config.sampler.max_batch)))
    return groups


@dataclass
class EvalRequest:
    target: str | Path | None = None
    overrides: Sequence[str] = ()
    against: str | Path | None = None
    best: bool = False
    endpoint: str | None = None
    endpoint_model: str | None = None
    rescore: Saved | None = None


@dataclass
class Target:
    name: str
    config: Config
    step: int = 0
    run: RunFolder | None = None
    endpoint: tuple[str, str | None] | None = None  # a URL and a model's name, which play in place of its own model


async def run_request(request: EvalRequest, progress: Progress) -> Json:
    url = request.endpoint
    if request.rescore and (request.against or url):
        raise InputError("--rescore plays nothing, so it goes with neither --against nor --endpoint.")
    if (url or request.endpoint_model) and not is_url(url or ""):
        raise InputError("--endpoint takes a base URL, such as http://127.0.0.1:8000/v1.")
    if url and ("@" in url or "?" in url):
        raise InputError("--endpoint is printed, so it may hold no login or query. Set RLROLLOUT_ENDPOINT_KEY.")
    target = find_target(request.target, request.overrides, best=request.best, needs_model=not url)
    if request.rescore:
        return await rescore(target.config, target.run, request.rescore, progress)
    if url:
        if target.config.env.kind == "gymnasium" or any(r.name == TOKEN_MATCH for r in target.config.env.reward):
            raise InputError(f"--endpoint gives only text, which neither env.kind gymnasium nor {TOKEN_MATCH} can use.")
        target.endpoint = url, request.endpoint_model
    return await evaluate_target(
        target, None if request.against is None else find_target(request.against, ()), progress
    )


def find_target(
    name: str | Path | None, overrides: Sequence[str], *, best: bool = False, needs_model: bool = True
) -> Target:
    """A run, a checkpoint, a config, or with no name the newest run."""
    name = newest_run().path if name is None else name
    if found := find_checkpoint(absolute(name), best=best):
        run, checkpoint = found
        if any(override.lstrip("+").startswith(("model.name=", "model=")) for override in overrides):
            raise InputError(f"'{name}' has weights of its own. To score another model, name the run's config.yaml.")
        config = load_config(run.config_file, overrides).replace("model", name=str(checkpoint.path))
        return Target(str(checkpoint.path), config, checkpoint.step, run)
    if best:
        raise InputError(f"--best needs a run, and '{name}' is none.")
    if absolute(name).is_dir() and (absolute(name) / "config.json").exists():
        raise InputError(f"'{name}' is a model, which has no tasks. Run: rlrollout eval CONFIG model.name={name}")
    config = with_checkpoints(load_config(name, overrides, needs_model=needs_model))
    found = find_checkpoint(Path(config.model.name)) if Path(config.model.name).is_absolute() else None
    return Target(str(name), config, *((found[1].step, found[0]) if found else ()))


async def evaluate_target(target: Target, against: Target | None, progress: Progress) -> Json:
    """`against` gives only its model: both play the tasks of `target`, under its settings."""
    config, targets = target.config, [target, *filter(None, [against])]
    if len({each.config.env.kind == "gymnasium" for each in targets}) > 1:
        raise InputError("--against: a language model and a Gymnasium policy cannot play the same tasks.")
    if config.env.kind == "proxy" and not config.env.eval_path:
        raise InputError("A proxy has no tasks of its own. Add env.eval_path=FILE env.reward=REWARD to the command.")
    if not config.eval.tasks:
        raise InputError(
            "eval.tasks is 0, so nothing is held out. Add eval.tasks=64 env.eval_path=FILE to the command."
        )
    score = _score_networks if config.env.kind == "gymnasium" else _score_models
    played = await score(config.model_copy(update={"ray": RayConfig()}), targets, progress)
    results = [
        {"target": each.name, "step": each.step, **summarise(groups)}
        for each, groups in zip(targets, played, strict=True)
    ]
    return results[0] | ({"against": results[1] | compare(*played)} if against else {})


async def _score_networks(config: Config, targets: list[Target], progress: Progress) -> list[list[Group]]:
    require_extra("gymnasium", "gymnasium")
    from rlrollout.orchestrator.control import score_control

    own_keys = ({"model": each.config.model, "control": each.config.control} for each in targets)
    return [await score_control(config.model_copy(update=keys), progress) for keys in own_keys]


async def _score_models(config: Config, targets: list[Target], progress: Progress) -> list[list[Group]]:
    async with AsyncExitStack() as stack:
        environment, task_sets = await check_environment(config, stack)
        for each in targets:
            if each.config.backend.kind == "tinker" and not each.endpoint:
                require_extra("tinker", "tinker")
            elif not each.endpoint:
                await asyncio.to_thread(check_model, each.config.model.name)
        await open_slots(environment, task_sets, progress)
        tasks = task_sets.held_out if config.env.eval_path else _never_trained(task_sets.held_out, targets)
        environment.trainer_state.global_step = targets[0].step
        played = []
        for each in targets:
            if each.endpoint:
                from rlrollout.rollout.endpoint import EndpointWorker

                remote = EndpointWorker(config, environment, *each.endpoint)
                stack.push_async_callback(remote.client.close)
                each.name, progress.model_ready = f"{await remote.find_model()} at {each.endpoint[0]}", True
                played.append(await play_held_out(config, remote.play, tasks, progress))
                continue
            own = config.model_copy(update={"model": each.config.model, "backend": each.config.backend})
            chat = await load_chat(own, environment, tasks[: config.eval.tasks], progress)
            from rlrollout.orchestrator.engines import place_tinker_sampler
            from rlrollout.orchestrator.placement import place_sampler
            from rlrollout.rollout.worker import RolloutWorker

            async with AsyncExitStack() as model_stack:
                place = place_tinker_sampler if own.backend.kind == "tinker" else place_sampler
                worker = RolloutWorker(own, environment, chat, await place(own, chat, each.step, model_stack))
                progress.model_ready = True
                played.append(await play_held_out(own, worker.play, tasks, progress))
                del worker
    return played


def _never_trained(tasks: list[Task], targets: list[Target]) -> list[Task]:
    """A changed task file or share moves the split, and a run must not be scored on what it has seen."""
    trained = set().union(*(target.run.prompt_keys() for target in targets if target.run))
    unseen = [task for task in tasks if prompt_key(task) not in trained]
    if not unseen:
        raise InputError(
            "The run was trained on every task that would be held out. Give others with env.eval_path=FILE."
        )
    if len(unseen) < len(tasks):
        logger.warning(
            f"{len(tasks) - len(unseen)} held-out tasks were among the run's training tasks, and are left out."
        )
    return unseen
