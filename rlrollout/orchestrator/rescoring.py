"""Scores a run's saved episodes again, with other reward functions and no model."""

from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Literal

from rlrollout.config.schema import Config
from rlrollout.envs.kinds import make_environment
from rlrollout.envs.rewards.builtin import TOKEN_MATCH
from rlrollout.envs.rewards.scorer import REWARD_FAULT
from rlrollout.envs.slots import all_or_none
from rlrollout.envs.tasks import prompt_key
from rlrollout.errors import InputError
from rlrollout.orchestrator.progress import Progress
from rlrollout.orchestrator.scores import summarise
from rlrollout.store.checkpoints import Checkpoint
from rlrollout.store.files import read_lines
from rlrollout.store.run_folder import RunFolder
from rlrollout.types import ENV_VERDICT, Episode, Group, Json, Task

Saved = Literal["held-out", "training"]

_GROUPS_AT_ONCE = 32


async def rescore(config: Config, run: RunFolder | None, which: Saved, progress: Progress) -> Json:
    """`config.model.name` is the checkpoint."""
    checkpoint = Checkpoint.at(Path(config.model.name))
    if run is None or checkpoint is None:
        raise InputError("--rescore needs a run or one of its checkpoints.")
    if config.env.kind == "gymnasium" or (config.env.kind == "proxy" and which == "training"):
        raise InputError(f"--rescore: these episodes of env.kind {config.env.kind} are not scored by env.reward.")
    if not config.env.reward:
        raise InputError("--rescore needs a reward function. Add env.reward=file.py:function to the command.")
    async with AsyncExitStack() as stack:
        environment, state = make_environment(config), checkpoint.state()
        stack.push_async_callback(environment.close)
        tasks = await environment.read_tasks()
        if which == "held-out":  # a task as its file has it: the saved one has lost how its numbers were typed
            typed, saved = (
                {(task.id, prompt_key(task)): task for task in tasks.held_out},
                run.eval_groups(checkpoint.step),
            )
            before = [replace(each, task=typed.get((each.task.id, prompt_key(each.task)), each.task)) for each in saved]
        elif tasks.fingerprint() != state["tasks"]:
            raise InputError("--rescore: the training tasks have changed, so the episodes cannot be matched to them.")
        else:
            added = (Task(**task) for task in state["collector"]["curriculum"]["added"])
            before = _training_groups(run, checkpoint.step, {task.id: task for task in (*tasks.train, *added)})
        if not before:
            raise InputError(f"--rescore: the run has saved no {which} episodes of step {checkpoint.step}.")
        scorer, had_functions = environment.scorer, bool(state["config"]["env"]["reward"])
        await scorer.check([group.task for group in before])
        if any(reward.name == TOKEN_MATCH for reward in config.env.reward):
            from rlrollout.model.chat import Chat

            scorer.use_tokens_of(Chat(config.model))
        environment.trainer_state.global_step = checkpoint.step
        after = [replace(group, episodes=[_unscored(e, had_functions) for e in group.episodes]) for group in before]
        waiting = zip(before, after, strict=True)

        async def score_some() -> None:
            for old, group in waiting:
                pairs = [(new, was) for new, was in zip(group.episodes, old.episodes, strict=True) if not new.reason]
                by_environment = [
                    (new, was) for new, was in pairs if new.reward is not None or ENV_VERDICT in was.extra
                ]
                if pairs:
                    await scorer.score(group.task, [new for new, _ in pairs], [None] * len(pairs))
                for new, was in () if config.env.success_reward else by_environment:
                    new.success = was.success and new.reward is not None
                progress.done += 1

        progress.begin("scoring", len(after), "groups")
        await all_or_none(score_some() for _ in range(_GROUPS_AT_ONCE))
    return {"target": str(checkpoint.path), "step": checkpoint.step, **summarise(after), "saved": summarise(before)}


def _training_groups(run: RunFolder, last_step: int, tasks: dict[str, Task]) -> list[Group]:
    members = defaultdict(list)
    for step in range(1, last_step + 1):
        for record in read_lines(run.episodes_of(step)):
            members[record["group"]].append(Episode.from_json({k: v for k, v in record.items() if k != "step"}))
    if unknown := next((own[0].task_id for own in members.values() if own[0].task_id not in tasks), None):
        raise InputError(f"--rescore: the task '{unknown}' has moved, so its episodes cannot be matched to it.")
    return [Group(number, tasks[own[0].task_id], own) for number, own in members.items()]


def _unscored(episode: Episode, had_functions: bool) -> Episode:
    """With only what its environment gave. One whose play failed stays failed."""
    earned = [turn.reward for turn in episode.turns if turn.reward is not None]
    own = episode.metrics.get("rewards/env", sum(earned) if earned else None if had_functions else 0.0)
    failure = episode.reason if episode.status == "failed" else episode.extra.get("failure")
    if failure and not failure.startswith(REWARD_FAULT):
        return replace(episode, reward=None, success=False, status="failed", reason=failure)
    return replace(episode, reward=own, success=False, status="pending", reason=None, metrics={}, extra={})
